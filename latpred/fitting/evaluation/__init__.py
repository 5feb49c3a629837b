"""The held-out splits that the accuracy figures come from."""
