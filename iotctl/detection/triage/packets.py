"""Copy the packets of one incident from captures to a pcap file."""

import ipaddress
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iotctl.capture.decoding import DECODER_LIBRARY, UNDECODED, FrameDecoder
from iotctl.capture.dtypes import LATER_FRAGMENT
from iotctl.capture.protocols import IPV4_MAPPED_PREFIX, PROTOCOL_NAMES, PROTOCOLS_WITH_PORTS
from iotctl.capture.reader import CaptureReader
from iotctl.detection.spool.scan import identify_capture
from iotctl.detection.triage.incidents import DistinctValues, IncidentSummary, format_time
from iotctl.errors import IotctlError
from iotctl.io.atomic import open_atomic
from iotctl.simulation.frames import Frames
from iotctl.simulation.pcap import PcapWriter

# Two captures of one interface give a packet slightly different timestamps.
TIME_TOLERANCE_US = 10_000
_PROTOCOL_NUMBERS = {name.lower(): number for number, name in PROTOCOL_NAMES.items()}
_ADDRESS = np.dtype("V16")  # the two native words of an address in a `PACKET`

type Mask = NDArray[np.bool_]

logger = logging.getLogger(__name__)


def write_incident_packets(
    incident: IncidentSummary, captures: Sequence[Path], output: Path | None
) -> int:
    """Write the packets of `incident` in `captures` to `output`, or to stdout for None.

    Return their number. Raise `IotctlError`, and write nothing, if there is none.
    """
    selector = _PacketSelector(incident)
    first_times_us = _read_first_times(captures)
    paths = sorted(first_times_us, key=first_times_us.__getitem__)
    with open_atomic(output) as file:
        writer, selected_count = None, 0
        for frames in selector.read_frames(paths):
            writer = writer or PcapWriter(file, int(frames.records["link"][0]))
            writer.write_frames(frames)
            selected_count += len(frames.records)
        if writer is None:
            raise IotctlError(
                f"the captures have no packet of incident {incident.id}, which lasted from "
                f"{format_time(incident.start_us)} to {format_time(incident.end_us)}; "
                "a ring buffer may have overwritten them"
            )
    if (first_us := first_times_us[paths[0]]) > incident.start_us + TIME_TOLERANCE_US:
        logger.warning("the captures start at %s, after the incident", format_time(first_us))
    if writer.omitted_count:
        logger.warning(
            "%s packets of another link type were omitted; extract each capture separately",
            f"{writer.omitted_count:,}",
        )
    return selected_count - writer.omitted_count


def _read_first_times(captures: Iterable[Path]) -> dict[Path, int]:
    """Return the time of the first packet of each of `captures` that has one."""
    first_times_us = {}
    for path in captures:
        with suppress(FileNotFoundError):  # deleted from a ring buffer since it was listed
            if identity := identify_capture(path, is_required=False):
                first_times_us[path] = identity.first_us
    return first_times_us


class _PacketSelector:
    """Selects packets in both directions by the times, hosts, protocols and ports of an incident.

    A condition is omitted if the alerts do not list all of its values.
    """

    def __init__(self, incident: IncidentSummary) -> None:
        """Select the packets of `incident`."""
        self._incident = incident
        self._sources, self._targets = map(_pack_addresses, (incident.sources, incident.targets))
        self._protocols = _parse_protocol_names(incident.protocols)
        # An alert names the addresses either inside a tunnel or outside it.
        kernel = DECODER_LIBRARY.load_kernel()
        self._decoders = FrameDecoder(kernel, True), FrameDecoder(kernel, False)

    def read_frames(self, paths: Iterable[Path]) -> Iterator[Frames]:
        """Yield the selected frames of the captures `paths`. A corrupt one is read in part."""
        start_us = self._incident.start_us - TIME_TOLERANCE_US
        end_us = self._incident.end_us + TIME_TOLERANCE_US
        for path in paths:
            try:
                with suppress(FileNotFoundError), CaptureReader(path) as reader:
                    for _, data, frames in reader:
                        frames = frames[(start_us <= frames["time"]) & (frames["time"] <= end_us)]
                        if len(frames) and (mask := self._match_frames(data, frames)).any():
                            yield Frames(data, frames[mask])
            except IotctlError as error:
                logger.warning("%s", error)

    def _match_frames(self, data: NDArray[np.uint8], frames: NDArray[np.void]) -> Mask:
        """Return which of `frames`, which index into `data`, belong to the incident."""
        inner, outer = (decoder.decode_frames(data, frames) for decoder in self._decoders)
        return self._match_packets(inner) | self._match_packets(outer)

    def _match_packets(self, packets: NDArray[np.void]) -> Mask:
        """Return which of the decoded `packets` belong to the incident."""
        src, dst = np.ascontiguousarray(packets["addresses"]).view(_ADDRESS).T
        mask = _match_addresses(src, self._sources) & _match_addresses(dst, self._targets)
        mask |= _match_addresses(dst, self._sources) & _match_addresses(src, self._targets)
        mask &= packets["protocol"] != UNDECODED
        if self._incident.has_tunnel:
            return mask
        if self._protocols:
            mask &= np.isin(packets["protocol"], self._protocols)
        ports = self._incident.ports
        if ports.is_complete and ports.values:
            mask &= (
                np.isin(packets["dst_port"], list(ports.values))
                | np.isin(packets["src_port"], list(ports.values))
                | ~np.isin(packets["protocol"], list(PROTOCOLS_WITH_PORTS))
                | (packets["fragment_type"] == LATER_FRAGMENT)
            )
        return mask


def _pack_addresses(hosts: DistinctValues[str]) -> NDArray[np.void] | None:
    """Return `hosts` in the layout of a `PACKET`, or None if some are not listed."""
    if not hosts.is_complete:
        return None
    words: list[int] = []
    for text in hosts.values:
        with suppress(ValueError):
            address = ipaddress.ip_address(text)
            number = int(address) | (IPV4_MAPPED_PREFIX if address.version == 4 else 0)
            words += divmod(number, 1 << 64)
    return np.array(words, np.uint64).view(_ADDRESS)


def _parse_protocol_names(protocols: DistinctValues[str]) -> list[int] | None:
    """Return the numbers of `protocols`, or None if some are not listed or not known."""
    if protocols.is_complete:
        with suppress(ValueError):  # a protocol without a name is written as its number
            return [int(_PROTOCOL_NUMBERS.get(name.lower(), name)) for name in protocols.values]
    return None


def _match_addresses(addresses: NDArray[np.void], hosts: NDArray[np.void] | None) -> Mask:
    """Return which of `addresses` are among `hosts`. None matches every address."""
    return np.ones(len(addresses), bool) if hosts is None else np.isin(addresses, hosts)
