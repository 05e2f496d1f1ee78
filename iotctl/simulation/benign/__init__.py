"""Benign scenarios, including those that resemble an attack."""
