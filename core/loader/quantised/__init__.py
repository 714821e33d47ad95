"""Quantised checkpoints in safetensors, and rounding at load."""
