"""Messages to token ids and back, in each model family's own format."""
