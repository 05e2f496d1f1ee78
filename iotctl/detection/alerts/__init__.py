"""Incidents, alerts and their EVE JSON encoding."""
