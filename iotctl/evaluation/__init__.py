"""Metrics, comparisons, explanations and plots."""
