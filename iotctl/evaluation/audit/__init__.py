"""Checks for table properties that make scores misleading."""
