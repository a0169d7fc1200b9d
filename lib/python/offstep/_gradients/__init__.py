"""How gradients reach the engine: one strategy for each gradient mode."""
