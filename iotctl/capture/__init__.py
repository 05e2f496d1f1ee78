"""Captures to flows: containers, packet decoding, the flow meter and host context."""
