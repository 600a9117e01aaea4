"""Other people's games, tools and models, as parts of an environment."""
