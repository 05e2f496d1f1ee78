"""The class names, bounds and ids that the writer and the reader of alerts share.

This module imports no heavy library, so that `iotctl alerts` starts quickly.
"""

import hashlib

AMPLIFICATION, ARP_SPOOF, FLOOD, TUNNEL = "amplification", "arp-spoof", "flood", "tunnel"
MAX_DISTINCT_VALUES = 1000  # sources, targets or ports that an alert counts
MAX_REPORTED_VALUES = 10  # those that it lists
# An incident emits an alert after each of these periods. The last one repeats, and the incident
# ends after a period without enough evidence.
PERIODS_US = (60_000_000, 300_000_000, 900_000_000)


def compute_id(key: str) -> int:
    """Return a hash of `key` with 51 bits, which a JSON number holds exactly."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 13
