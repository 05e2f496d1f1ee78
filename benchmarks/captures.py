"""Large captures for the benchmarks, made by repeating real ones with shifted times and addresses.

They are only ever read from disk: nothing here sends a packet.
"""

import hashlib
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import ROOT, create_work_directory
from iotctl.capture.reader import CaptureReader
from iotctl.capture.streams import find_captures

DEMO = ROOT / "examples" / "demo"
START_S = 1_700_000_000
FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262_144, 1)
RECORD_HEADER = 16
ETHERNET, IPV4, IPV6, ARP = 1, 0x800, 0x86DD, 0x806
# The offset in a frame of a middle byte of each address.
ADDRESS_BYTES = {IPV4: (27, 31), ARP: (29, 39), IPV6: (30, 46)}


def build_mixed_capture(packets: int, source: Path = DEMO) -> Path:
    """Return a capture of `packets` packets that repeats `source` with new addresses."""
    path = _get_cache_path("mixed", packets, source)
    if not path.exists():
        data, starts, times = _read_template(source)
        addresses = _find_address_offsets(data, starts)
        with (temporary_path := path.with_suffix(".tmp")).open("wb") as file:
            file.write(FILE_HEADER)
            for copy, written_count in enumerate(range(0, packets, len(starts))):
                shifted = data.copy()
                shifted[addresses] ^= copy % 256
                shifted[addresses + 1] ^= copy // 256 % 256
                _write_timestamps(shifted, starts, times + copy * (times[-1] + 1000))
                remaining_count = packets - written_count
                file.write(
                    shifted[: starts[remaining_count]] if remaining_count < len(starts) else shifted
                )
        temporary_path.replace(path)
    return path


def build_syn_flood(flows: int, per_second: int = 50_000) -> Path:
    """Return a capture of one SYN from each of `flows` sources, `per_second` a second."""
    path = _get_cache_path("flood", flows, per_second)
    if not path.exists():
        frame = b"\x02" * 6 + b"\x04" * 6 + struct.pack(">H", IPV4)
        frame += struct.pack(">BBHHHBBHII", 0x45, 0, 40, 1, 0, 64, 6, 0, 0, 0xC0A80018)
        frame += struct.pack(">HHIIBBHHH", 0, 80, 0, 0, 0x50, 0x02, 512, 0, 0)
        record = np.frombuffer(struct.pack("<8xII", len(frame), len(frame)) + frame, np.uint8)
        rng = np.random.default_rng(0)
        with (temporary_path := path.with_suffix(".tmp")).open("wb") as file:
            file.write(FILE_HEADER)
            for first in range(0, flows, 100_000):
                numbers = np.arange(first, min(first + 100_000, flows))
                rows = np.tile(record, (len(numbers), 1))
                sources = (numbers * 2_654_435_761 % 2**32).astype(">u4")  # all different
                rows[:, 42:46] = sources.view(np.uint8).reshape(-1, 4)
                rows[:, 50:52] = rng.integers(4, 256, (len(numbers), 2))
                starts = np.arange(len(numbers)) * len(record)
                _write_timestamps(rows.ravel(), starts, numbers * 1_000_000 // per_second)
                file.write(rows)
        temporary_path.replace(path)
    return path


def build_small_captures(count: int, packets: int = 200, source: Path = DEMO) -> Path:
    """Return a directory of `count` captures of `packets` packets from `source`, an hour apart."""
    directory = _get_cache_path("small", f"{count}x{packets}", source).with_suffix("")
    if not directory.exists():
        data, starts, times = _read_template(source)
        (temporary_path := directory.with_suffix(".tmp")).mkdir(exist_ok=True)
        for number in range(count):
            first = number * packets % (len(starts) - packets)
            records = data[starts[first] : starts[first + packets]].copy()
            kept = slice(first, first + packets)
            shift = number * 3_600_000_000 - times[first]
            _write_timestamps(records, starts[kept] - starts[first], times[kept] + shift)
            (temporary_path / f"{number}.pcap").write_bytes(FILE_HEADER + records.tobytes())
        temporary_path.replace(directory)
    return directory


def _get_cache_path(kind: str, size: object, variant: object) -> Path:
    """Return the path of the generated capture of this `kind`, `size` and `variant`."""
    digest = hashlib.sha256(str(variant).encode()).hexdigest()[:6]
    return create_work_directory("captures") / f"{kind}-{size}-{digest}.pcap"


def _read_template(source: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]:
    """Return the Ethernet records below `source`, their offsets, and times with gaps under 60 s."""
    data, starts, times = bytearray(), [], []
    for path in find_captures([source]).captures:
        with CaptureReader(path) as reader:
            for chunk in reader:
                for time, length, start, captured, link in chunk.frames.tolist():
                    if link == ETHERNET and captured >= 42:
                        starts.append(len(data))
                        times.append(time)
                        data += struct.pack("<8xII", captured, length)
                        data += chunk.data[start : start + captured].data
    gaps = np.diff(times, prepend=times[0]).clip(0, 60_000_000)
    return np.frombuffer(data, np.uint8), np.array(starts), gaps.cumsum()


def _find_address_offsets(data: NDArray[np.uint8], starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the offset of a middle byte of each address in the records of `data` at `starts`."""
    frames = starts + RECORD_HEADER
    ether_types = data[frames + 12].astype(int) << 8 | data[frames + 13]
    return np.concatenate(
        [
            frames[ether_types == ether_type] + offset
            for ether_type, offsets in ADDRESS_BYTES.items()
            for offset in offsets
        ]
    )


def _write_timestamps(
    data: NDArray[np.uint8], starts: NDArray[np.int64], times: NDArray[np.int64]
) -> None:
    """Store `times`, in microseconds, in the records of `data` at `starts`."""
    timestamps = np.stack([START_S + times // 1_000_000, times % 1_000_000], axis=1).astype("<u4")
    data[starts[:, None] + np.arange(8)] = timestamps.view(np.uint8)
