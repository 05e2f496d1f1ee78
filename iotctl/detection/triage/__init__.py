"""Read EVE logs back: summarize their alerts, and extract the packets of an incident."""
