"""Checks for plugin authors: `forerun check`, and the same checks as a pytest suite."""
