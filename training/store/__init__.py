"""The feature store: its format, reader and writer."""
