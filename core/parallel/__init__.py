"""Tensor parallelism: one model on several processes, of which rank 0 runs the engine."""
