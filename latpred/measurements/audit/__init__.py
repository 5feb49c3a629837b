"""Finding rows that cannot be true, or that did not time what they say."""
