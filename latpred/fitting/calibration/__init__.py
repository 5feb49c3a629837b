"""Corrections for one GPU, fitted from a few of the user's measurements."""
