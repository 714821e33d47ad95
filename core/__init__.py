"""The engine. It names no speculative method and imports no plugin. Only what `forerun` exports is public."""
