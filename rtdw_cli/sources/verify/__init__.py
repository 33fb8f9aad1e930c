"""`--verify`: a database against the warehouse, by content, while both are being written."""
