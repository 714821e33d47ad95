"""The plugin author's kit: `forerun check`, and the same as a pytest suite."""
