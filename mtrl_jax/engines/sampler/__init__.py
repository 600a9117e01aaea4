"""Generation with continuous batching over a shared prefix cache."""
