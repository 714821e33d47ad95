"""A request's state, from input processing through scheduling to commit."""
