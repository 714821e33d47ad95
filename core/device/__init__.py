"""The device: its memory, copies to and from it, and CUDA graphs."""
