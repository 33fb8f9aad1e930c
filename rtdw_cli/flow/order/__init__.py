"""Merging the streams of several sources into one."""
