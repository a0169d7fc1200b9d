"""Which parameters there are, and how the engine sees each."""
