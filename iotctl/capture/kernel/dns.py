"""Measure DNS queries and count failed responses."""

import numpy as np

from iotctl.capture.kernel.base import (
    Array,
    Record,
    clear_record,
    kernel,
    mix_hash,
    read_u8,
    read_u16,
)

HEADER_SIZE = 12
MAX_LABEL_BYTES = 63
# A, NS, SOA, PTR, AAAA, SRV, NAPTR, DS, SVCB and HTTPS; 0 is a type that was not captured.
USUAL_TYPES = (1, 2, 6, 12, 28, 33, 35, 43, 64, 65, 0)
N_LOG_N = np.array([0.0, *(n * np.log2(n) for n in range(1, 257))]).round(12)
LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)


@kernel
def inspect_query(histogram: Record, messages: Record, message: Array) -> None:
    """Add the first question of the query `message` to `messages`. `histogram` is a buffer."""
    clear_record(histogram)
    offset, character_count, n_log_n_sum = HEADER_SIZE, 0, 0.0
    name_hash = domain_hash = last_label_hash = np.uint64(0)
    while 0 < read_u8(message, offset) <= MAX_LABEL_BYTES:
        length, label_hash = read_u8(message, offset), np.uint64(0)
        for index in range(offset + 1, min(offset + 1 + length, len(message))):
            character = LOWER_CASE[np.uintp(read_u8(message, index))]
            count = histogram.counts[character]
            histogram.counts[character] = count + 1
            n_log_n_sum += N_LOG_N[count + 1] - N_LOG_N[count]
            character_count += 1
            label_hash = label_hash * np.uint64(257) + np.uint64(character)
        name_hash = mix_hash(name_hash, label_hash)
        domain_hash = mix_hash(mix_hash(0, last_label_hash), label_hash)
        last_label_hash = label_hash
        messages.dns_label_max = max(messages.dns_label_max, length)
        offset += 1 + length

    entropy = (N_LOG_N[character_count] - n_log_n_sum) / max(character_count, 1)
    messages.dns_name_entropy = max(messages.dns_name_entropy, entropy)
    messages.dns_name_max = max(messages.dns_name_max, offset - HEADER_SIZE - 1)
    messages.dns_unusual_queries += read_u16(message, offset + 1) not in USUAL_TYPES
    if messages.dns_queries and np.uint32(domain_hash) == messages.last_domain_hash:
        messages.dns_subdomain_changes += np.uint32(name_hash) != messages.last_hash
    messages.last_hash, messages.last_domain_hash = name_hash, domain_hash
    messages.dns_queries += 1


@kernel
def inspect_dns(histogram: Record, messages: Record, message: Array) -> None:
    """Add the DNS `message` to `messages`, if it is a standard query or its response."""
    flags, question_count = read_u16(message, 2), read_u16(message, 4)
    if len(message) < HEADER_SIZE or flags & 0x7800 or question_count > 1:
        return
    if flags & 0x8000:
        messages.dns_failures += flags & 15 != 0
        messages.error_count += flags & 15 != 0
    elif question_count:
        inspect_query(histogram, messages, message)
