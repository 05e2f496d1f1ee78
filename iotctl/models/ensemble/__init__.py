"""Combination of trained models by mean, vote or stacking."""
