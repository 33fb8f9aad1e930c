"""Standing queries: a first result, then its changes."""
