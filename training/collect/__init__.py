"""Filling a feature store with a model's replies."""
