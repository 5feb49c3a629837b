"""A trained model: its files, its formulas and its trees."""
