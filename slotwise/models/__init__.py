"""Checkpoints, adapters, tokenizers and the one forward pass."""
