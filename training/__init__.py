"""The feature store, and the training loop that is the same for every method."""
