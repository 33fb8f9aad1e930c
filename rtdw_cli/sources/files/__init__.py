"""Capture from a file, a glob, a drop folder or standard input."""

from rtdw_cli.sources.files.source import FileSource

__all__ = ["FileSource"]
