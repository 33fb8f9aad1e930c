"""The hot response cache: answers to named queries, kept as plain files.

A hit runs only `definition`, `keys`, `freshness`, `shelf` and `answering`, which import no data library.
"""
