"""What plugins implement and what they are handed. `forerun` exports all of it."""
