"""Flat files in numbered cycles, for systems that only take batches."""
