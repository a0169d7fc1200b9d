"""Optimizer classes other than AdamW, which step on the device with state from the host."""
