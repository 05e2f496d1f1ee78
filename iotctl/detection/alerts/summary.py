"""Describe an alert in one sentence: "192.0.2.7 probed 997 TCP ports on 192.0.2.20 in 41 s"."""

from collections.abc import Mapping
from typing import Any

from iotctl.capture.protocols import ICMP, ICMPV6, PROTOCOL_NAMES
from iotctl.capture.stats import format_count
from iotctl.detection.alerts.alert import Alert
from iotctl.detection.alerts.conventions import (
    AMPLIFICATION,
    ARP_SPOOF,
    FLOOD,
    MAX_DISTINCT_VALUES,
    TUNNEL,
)
from iotctl.detection.alerts.flows import UNKNOWN, Flow
from iotctl.detection.text import sanitize_text

# The sentence for each class. `destination` is the ports, if any, and the targets.
_TEMPLATES = {
    "scan": "{sources} probed {destination}{method} in {duration}",
    FLOOD: "{sources} flooded {destination} with {packets} in {duration}",
    AMPLIFICATION: "{sources} reflected {packets} to {targets} in {duration}",
    "slow-dos": "{sources} held {connections} open to {destination} for {duration}",
    "bruteforce": "{sources} guessed passwords at {destination} with {connections} in {duration}",
    ARP_SPOOF: "{device} claimed {addresses} in ARP packets to {targets} for {duration}",
    TUNNEL: "{sources} tunnelled data through {carrier} to {targets} for {duration}",
}
_DEFAULT_TEMPLATE = "{sources} sent {class_flows} to {destination}{method} in {duration}"


def get_protocol_name(protocol: int) -> str:
    """Return the name of the IP `protocol`, or its number if it has none."""
    return PROTOCOL_NAMES.get(protocol) or str(protocol)


def summarize_alert(alert: Alert, flow: Flow) -> str:
    """Return the sentence for `alert`, whose example is `flow`."""
    has_one_protocol = len(alert.protocols) == 1 and flow.protocol != UNKNOWN
    protocol = f"{get_protocol_name(flow.protocol)} " if has_one_protocol else ""
    targets = _describe_hosts(alert.targets, flow.dst_ip, flow.dst_name, alert.flow_count)
    destination, method, packet_noun = targets, "", "packet"
    if len(alert.ports) == 1:
        destination = f"{protocol}port {next(iter(alert.ports))} on {targets}"
    elif alert.ports:
        destination = f"{_count_distinct(alert.ports, f'{protocol}port')} on {targets}"
    elif protocol:
        method = f" by {protocol.strip()}"
    if not alert.ports or flow.label == AMPLIFICATION:
        packet_noun = f"{protocol}packet"
    packets = format_count(alert.fwd_packets, packet_noun)
    addresses = " and ".join(alert.sources) if len(alert.sources) <= 2 else None
    return _TEMPLATES.get(flow.label, _DEFAULT_TEMPLATE).format(
        sources=_describe_hosts(alert.sources, flow.src_ip, flow.src_name, alert.flow_count),
        targets=targets,
        destination=destination,
        method=method,
        packets=packets if alert.fwd_packets else format_count(alert.flow_count, "flow"),
        connections=format_count(alert.flow_count, "connection"),
        class_flows=format_count(alert.flow_count, f"{flow.label} flow"),
        device=_describe_host(flow.src_mac or "A device", flow.src_name),
        addresses=addresses or _count_distinct(alert.sources, "host"),
        carrier="ICMP" if flow.protocol in (ICMP, ICMPV6) else "DNS",
        duration=_format_duration(alert.end_us - alert.start_us),
    )


def _describe_host(address: str, name: str = "") -> str:
    """Return `address`, followed by the host `name` if there is one."""
    return f"{address} ({sanitize_text(name)})" if name else address or "an unknown host"


def _describe_hosts(hosts: Mapping[str, int], address: str, name: str, flow_count: int) -> str:
    """Describe `hosts`, which maps addresses to their share of `flow_count`.

    The example's `address` and `name` are included, unless it is one of many.
    """
    if len(hosts) == 1:
        return _describe_host(address, name)
    if len(hosts) == 2:
        other_address = next(host for host in hosts if host != address)
        return f"{_describe_host(address, name)} and {_describe_host(other_address)}"
    if 2 * hosts.get(address, 0) > flow_count and len(hosts) < MAX_DISTINCT_VALUES:
        return f"{_describe_host(address, name)} and {len(hosts) - 1} other hosts"
    return _count_distinct(hosts, "host")


def _count_distinct(counter: Mapping[Any, int], noun: str) -> str:
    """Return the number of keys in `counter` with `noun`, as a minimum if it is at the limit."""
    count = min(len(counter), MAX_DISTINCT_VALUES)
    return f"{count:,}{'+' if count == MAX_DISTINCT_VALUES else ''} {noun}s"


def _format_duration(duration_us: int) -> str:
    """Format `duration_us` in seconds or minutes."""
    seconds = duration_us / 1e6
    if seconds < 1:
        return "under 1 s"
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} min"
