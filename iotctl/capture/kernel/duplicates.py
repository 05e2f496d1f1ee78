"""Recognize the copies of a packet that mirror ports and multi-interface captures produce.

A recent packet with the same IP and transport content is found by its fingerprint. But senders
repeat packets too, so only systematic duplication is removed. The evidence is a score that rises
when packets come in pairs and falls when they come alone. There is one score for each source and
destination, and one for the stream, which stands in for pairs of hosts without a history.

The hashes are not seeded, because a collision affects the rows, which must be reproducible.
"""

import numpy as np

from iotctl.capture.dtypes import FINGERPRINT_TIMEOUT_US
from iotctl.capture.kernel.base import Array, Record, clear_record, hash_bytes, kernel, mix_hash

# Each value is the number of times to add the packet to its flow. KEEP_TWICE also restores the
# previous packet, which was wrongly skipped.
SKIP, KEEP, KEEP_TWICE = range(3)
CLEAN, UNKNOWN, MIRRORED = range(3)  # what the scores said when a packet first arrived
FINGERPRINT_BYTES = 48  # from the start of the transport header
MAX_COPIES = 3  # by other paths
MAX_PATH_DELAY_US = 50_000  # less than any retransmission timeout
# The delay of an identical copy: with an IP id; without one; and with neither id nor history.
MAX_ID_DELAY_US, MAX_DELAY_US, MAX_FIRST_DELAY_US = 5000, 999, 50
MIN_SCORE, MIN_UNKNOWN_SCORE, MAX_SCORE = -8, -2, 16
PAIR_BONUS = 3  # for a copy; its original has scored -1
MIN_MIRRORED_SCORE = 5  # of a pair of hosts; three copied packets in a row reach it


@kernel
def add_score(duplicates: Record, pair: Record, amount: int) -> None:
    """Add `amount` to the score of `pair` and to that of the stream, in `duplicates`."""
    pair.score = min(max(pair.score + amount, MIN_SCORE), MAX_SCORE)
    duplicates.score = min(max(duplicates.score + amount, MIN_SCORE), MAX_SCORE)


@kernel
def assess_scores(duplicates: Record, pair: Record) -> int:
    """Return CLEAN, UNKNOWN or MIRRORED for the next packet of `pair`."""
    if pair.score >= MIN_MIRRORED_SCORE:
        return MIRRORED
    if min(pair.score, duplicates.score) < MIN_UNKNOWN_SCORE:
        return CLEAN
    return MIRRORED if duplicates.score > 0 else UNKNOWN


@kernel
def classify_repetition(duplicates: Record, pair: Record, entry: Record, packet: Record) -> int:
    """Return SKIP, KEEP or KEEP_TWICE for `packet`, which repeats `entry` on the same path."""
    delay = abs(packet.time - entry.time)
    is_close = delay <= (MAX_ID_DELAY_US if packet.ip_id else MAX_DELAY_US)
    is_first_of_pair = pair.score == -1
    entry.time = packet.time
    entry.repeat_count = min(entry.repeat_count + 1, 3)
    if entry.repeat_count == 1 and is_close:
        add_score(duplicates, pair, PAIR_BONUS)
        entry.was_scored = True
    if entry.evidence == MIRRORED:  # every second packet is a copy, even in a flood
        entry.was_skipped = is_close and not entry.was_skipped
    elif entry.repeat_count == 1:
        is_likely_copy = packet.ip_id != 0 or (is_first_of_pair and delay <= MAX_FIRST_DELAY_US)
        entry.was_skipped = is_close and is_likely_copy and entry.evidence == UNKNOWN
    elif entry.repeat_count == 2:  # a third equal packet shows that the sender repeats itself
        add_score(duplicates, pair, -PAIR_BONUS * entry.was_scored)
        if entry.was_skipped:
            entry.was_skipped = False
            return KEEP_TWICE
    return SKIP if entry.was_skipped else KEEP


@kernel
def classify_packet(meter: Record, frame: Array) -> int:
    """Return SKIP, KEEP or KEEP_TWICE for `meter.packet`, which was decoded from `frame`."""
    packet, duplicates, words = meter.packet, meter.duplicates, meter.packet.addresses
    pair_hash = mix_hash(mix_hash(mix_hash(mix_hash(0, words[0]), words[1]), words[2]), words[3])
    pair = duplicates.pairs[pair_hash & np.uint64(len(duplicates.pairs) - 1)]
    if pair.tag != pair_hash >> np.uint64(48):
        pair.tag, pair.score = pair_hash >> np.uint64(48), 0

    start, size = packet.payload_offset - packet.header_length, packet.payload_length
    fields = size << 32 | packet.protocol << 16 | packet.ip_id
    stop = start + min(packet.header_length + size, FINGERPRINT_BYTES)
    fingerprint = hash_bytes(mix_hash(pair_hash, fields), frame, start, stop)
    fingerprint = mix_hash(fingerprint, packet.datagram_key[4])
    entry = duplicates.fingerprints[fingerprint & np.uint64(len(duplicates.fingerprints) - 1)]
    fingerprint += np.uint64(meter.progress.generation)  # no match across a clock jump
    path_hash = mix_hash(mix_hash(packet.link_path, packet.src_mac), packet.dst_mac)
    path = np.uint16(path_hash >> np.uint64(48))

    is_match = entry.value == fingerprint and abs(packet.time - entry.time) <= MAX_PATH_DELAY_US
    if is_match and meter.progress.clock - entry.time <= FINGERPRINT_TIMEOUT_US:
        if entry.path != path and entry.copy_count < MAX_COPIES:
            add_score(duplicates, pair, PAIR_BONUS * (entry.copy_count == 0))
            entry.copy_count += 1
            is_mirrored = entry.evidence != CLEAN or pair.score > MIN_MIRRORED_SCORE + 1
            return SKIP if is_mirrored else KEEP
        # If copies take another path, a packet on the first path is an original.
        if entry.path == path and entry.ttl == packet.ttl and not entry.copy_count:
            return classify_repetition(duplicates, pair, entry, packet)
    clear_record(entry)
    entry.value, entry.time, entry.path, entry.ttl = fingerprint, packet.time, path, packet.ttl
    entry.evidence = assess_scores(duplicates, pair)
    add_score(duplicates, pair, -1)
    return KEEP


@kernel
def reset_scores(duplicates: Record) -> None:
    """Clear the scores in `duplicates` for a new stream."""
    duplicates.score = 0
    for index in range(len(duplicates.pairs)):
        clear_record(duplicates.pairs[index])
