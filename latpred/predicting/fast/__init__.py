"""What makes a prediction quick. Nothing here changes an answer."""
