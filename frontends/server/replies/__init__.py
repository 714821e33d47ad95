"""Writes results in each API's form, whole or as a stream."""
