"""`--verify`: a source against the warehouse, by content, while both are being written."""
