"""Playing episodes: the recorder, the built-in agent and the scheduler."""
