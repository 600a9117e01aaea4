"""What `mtrl check` looks at: the data, the tools, the reward, and a model's first rollouts."""
