"""HTTP: OpenAI's protocol, and agents behind URLs."""
