"""Readers: one file for each format, all giving rows of the measurement table."""
