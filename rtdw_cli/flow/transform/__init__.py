"""Row-by-row SQL on the stream: rules are parsed, bound to a table's columns, and applied to its changes."""
