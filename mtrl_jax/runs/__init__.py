"""What a run stores: its folder, checkpoints, episodes and MLflow's copy."""
