"""One module or folder a source, each writing the stream."""
