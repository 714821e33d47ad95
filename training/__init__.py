"""Collecting features from a target model, and training draft heads on them."""
