"""The stream format: its types, events, reader and writer."""
