"""Drawing tokens: what a sampler must do, and the built-in one."""
