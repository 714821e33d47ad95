"""Finding, choosing and starting plugins."""
