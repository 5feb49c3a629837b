"""Bringing in the measurements that a user already has."""
