"""For building the project. None of it is installed."""
