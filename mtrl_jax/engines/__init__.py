"""The stateful parts of a run. No engine knows of another."""
