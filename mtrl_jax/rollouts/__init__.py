"""Playing episodes: an agent, its environment, and whatever answers its chat calls."""
