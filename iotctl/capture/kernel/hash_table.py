"""A chained hash table over an array of records, `entries`. The caller allocates the slots.

Chains are doubly linked, so that a removal does not wait for other entries to be read from memory.
"""

import numpy as np

from iotctl.capture.kernel.base import Array, HashKey, Record, kernel

ABSENT = -1


@kernel
def read_key(words: Array) -> HashKey:
    """Return the five-element array `words` as a tuple."""
    return words[0], words[1], words[2], words[3], words[4]


@kernel
def compute_bucket(hash_seed: Array, buckets: Array, key: HashKey) -> int:
    """Return the index of `key` in `buckets`.

    The hash is pair-multiply-shift, which is universal: without knowing `hash_seed`, a sender
    cannot choose keys that collide.
    """
    half = np.uint64(32)
    total = hash_seed[10]
    for index in range(5):
        word = np.uint64(key[index])
        low = word & np.uint64(0xFFFFFFFF)
        total += (hash_seed[2 * index] + low) * (hash_seed[2 * index + 1] + (word >> half))
    # Scans produce consecutive keys, which some seeds would cluster without a final mixing step.
    total = (total ^ total >> half) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.int64(total >> half)) & len(buckets) - 1


@kernel
def find_entry(entries: Array, buckets: Array, bucket: int, key: HashKey) -> int:
    """Return the slot of `key` in the chain of `bucket`, or ABSENT."""
    slot: int = buckets[bucket] - 1
    while slot != ABSENT and read_key(entries[slot].key) != key:
        slot = entries[slot].next - 1
    return slot


@kernel
def insert_entry(entries: Array, buckets: Array, bucket: int, slot: int, key: HashKey) -> None:
    """Give the entry in `slot` the key `key`, and prepend it to the chain of `bucket`."""
    entry = entries[slot]
    for index in range(5):
        entry.key[index] = key[index]
    entry.bucket = bucket + 1
    entry.next = buckets[bucket]
    if entry.next:
        entries[entry.next - 1].bucket = -slot - 1
    buckets[bucket] = slot + 1


@kernel
def remove_entry(entries: Array, buckets: Array, slot: int) -> None:
    """Remove the entry in `slot` from its chain, if it is in one."""
    entry: Record = entries[slot]
    if not entry.bucket:
        return
    if entry.next:
        entries[entry.next - 1].bucket = entry.bucket
    if entry.bucket > 0:
        buckets[entry.bucket - 1] = entry.next
    else:
        entries[-entry.bucket - 1].next = entry.next
    entry.bucket = 0


@kernel
def remove_all_entries(table: Record) -> None:
    """Empty the ring buffer `table`, in time proportional to the number of used entries."""
    for slot in range(min(table.added_count, len(table.entries))):
        remove_entry(table.entries, table.buckets, slot)
    table.added_count = 0


@kernel
def rehash_entry(hash_seed: Array, entries: Array, buckets: Array, slot: int) -> None:
    """Insert the loaded entry in `slot` under `hash_seed`, if it was in the table when saved."""
    if entries[slot].bucket:
        key = read_key(entries[slot].key)
        insert_entry(entries, buckets, compute_bucket(hash_seed, buckets, key), slot, key)


@kernel
def get_or_add_entry(hash_seed: Array, table: Record, key: HashKey) -> tuple[int, bool]:
    """Return the slot of `key` in the ring buffer `table`, and whether it was already there.

    A new entry replaces the oldest one, and keeps that one's other fields.
    """
    bucket = compute_bucket(hash_seed, table.buckets, key)
    slot = find_entry(table.entries, table.buckets, bucket, key)
    if slot != ABSENT:
        return slot, True
    slot = table.added_count % len(table.entries)
    table.added_count += 1
    remove_entry(table.entries, table.buckets, slot)
    insert_entry(table.entries, table.buckets, bucket, slot, key)
    return slot, False


@kernel
def rehash_table(hash_seed: Array, table: Record) -> None:
    """Call `rehash_entry` with `hash_seed` for each used entry of the ring buffer `table`."""
    for slot in range(min(table.added_count, len(table.entries))):
        rehash_entry(hash_seed, table.entries, table.buckets, slot)
