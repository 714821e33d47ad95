"""Drafting: running proposers, merging their drafts, and the budget."""
