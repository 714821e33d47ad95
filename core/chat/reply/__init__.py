"""From a completion's tokens to reasoning, text and calls."""
