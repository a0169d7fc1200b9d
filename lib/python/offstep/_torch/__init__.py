"""CUDA calls, and every use of an API that is private to PyTorch."""
