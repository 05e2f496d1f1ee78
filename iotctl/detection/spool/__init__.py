"""Incremental detection on a directory of rotated captures."""
