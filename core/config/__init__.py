"""Settings, and the files that hold them."""
