"""Timing engines side by side: `forerun bench` and `forerun tune`."""
