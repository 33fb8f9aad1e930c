"""Rewriting stored files: the sweep, and taking out what is erased or has expired."""
