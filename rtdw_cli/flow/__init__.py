"""Filters between capture and load."""
