"""The native back end: decoders that are built from our own kernels."""
