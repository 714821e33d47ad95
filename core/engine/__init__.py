"""The step loop, its assembly, and the entry points built on it."""
