"""The optimizer's state, as PyTorch and checkpoints see it."""
