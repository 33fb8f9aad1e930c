"""Writing to the warehouse: `load` fills a `Pending` from the stream, and `commit` stores it."""
