"""Reading the change log: as SQL in `changes`, as events in `feed`, and how far in `cursors`."""
