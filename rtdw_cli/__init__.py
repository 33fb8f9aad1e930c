"""A real-time data warehouse made of Unix commands."""

__version__ = "0.1.0"
