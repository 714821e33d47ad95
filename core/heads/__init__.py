"""What the core lends to draft heads: strict loading, and layers that run on the tuned kernels."""
