"""Latency, memory and energy measurements of exported models."""
