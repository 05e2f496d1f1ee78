"""A checksum of a Parquet footer's column names and metadata, which page checksums do not cover."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import IO

TRAILER_BYTES = 8  # the footer's size and the magic number
CHECKSUM_KEY = b"iotctl.checksum"
# pyarrow and pandas add this key when they write a copy, whose columns may differ legitimately.
COPY_KEY = b"ARROW:schema"


def add_checksum(column_names: Iterable[str], footer: Mapping[str, str]) -> dict[bytes, bytes]:
    """Return the key-value metadata `footer` with a checksum of itself and `column_names`."""
    encoded = {key.encode(): value.encode() for key, value in footer.items()}
    return encoded | {CHECKSUM_KEY: _compute_checksum(column_names, encoded)}


def is_footer_intact(
    file: IO[bytes], column_names: Iterable[str], footer: Mapping[bytes, bytes]
) -> bool:
    """Return False if `file` has a checksum that its parsed `column_names` and `footer` fail."""
    if CHECKSUM_KEY in footer:
        return COPY_KEY in footer or footer[CHECKSUM_KEY] == _compute_checksum(column_names, footer)
    # A corrupt field can end the parsing early, which would drop the recipe unnoticed.
    trailer_offset = file.seek(-TRAILER_BYTES, os.SEEK_END)
    footer_size = int.from_bytes(file.read(4), "little")
    file.seek(trailer_offset - footer_size)
    return CHECKSUM_KEY not in file.read(footer_size)


def _compute_checksum(column_names: Iterable[str], footer: Mapping[bytes, bytes]) -> bytes:
    """Return the CRC-32 of `column_names` and the other entries of `footer`, in hexadecimal."""
    checksum = zlib.crc32("\0".join(column_names).encode())
    for key in sorted(footer.keys() - {CHECKSUM_KEY}):
        checksum = zlib.crc32(footer[key], zlib.crc32(key, checksum))
    return b"%08x" % checksum
