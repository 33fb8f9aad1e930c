"""Data marts. A recipe computes the rows, storing.py keeps them as `mart.NAME`, and targets copy them out."""
