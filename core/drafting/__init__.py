"""From the proposers' guesses to the drafts that a step verifies."""
