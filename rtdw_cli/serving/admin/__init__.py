"""Care of a warehouse: checking, backing up, erasing and altering."""
