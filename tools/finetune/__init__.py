"""Fine-tunes a language model through offstep. This is what `tools/dev run` runs."""
