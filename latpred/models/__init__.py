"""Fitting, storing and running the learned models."""
