"""The warehouse folder: its catalog, and how it is loaded, swept and read."""
