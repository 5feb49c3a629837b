"""Measured times: their table, the store, and the files and public sources that they come from."""
