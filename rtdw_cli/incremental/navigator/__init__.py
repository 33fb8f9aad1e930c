"""The aggregate navigator: answering a query on the detail from an aggregate that has the same answer.

`vocabulary` rules most queries out by their words alone, `matching` proves that an aggregate holds what a
query needs, `moments` that no bucket is cut by it, and `routing` rewrites the query.
"""
