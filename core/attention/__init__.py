"""The paged KV cache, and the layout of a pass's rows and draft trees."""
