"""Stages that prepare a table for training."""
