"""The C ABI, and the engine's handle."""
