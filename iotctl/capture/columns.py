"""The columns that `extract` writes. The kernel, the importer and the manual all use this list."""

from typing import Literal, NamedTuple

from iotctl.capture.host_counts import HOST_COLUMNS, MEDIUM, PEERS, PORTS, WINDOWS_S, HostCount
from iotctl.capture.protocols import ARP

# The values of the column `end_reason`, indexed by `dtypes.EndReason`.
END_REASONS = (
    *("open", "fin", "rst", "timeout"),
    *("new_message", "table_full", "clock_jump", "end_of_input"),
)

ValueType = Literal["int", "float", "text", "time"]


class Column(NamedTuple):
    """One column. `cicflowmeter` is its name in CICFlowMeter v4, if v4 has it."""

    name: str
    value_type: ValueType
    unit: str
    meaning: str
    cicflowmeter: str | None = None


def _define_statistics(
    name: str, unit: str, series: str, v4_prefix: str, order: str
) -> list[Column]:
    """Return the columns of the statistics named in `order` of the `series` called `name`, in `unit`.

    `v4_prefix` starts their names in CICFlowMeter v4.
    """
    labels = {
        "total": "Sum",
        "min": "Minimum",
        "max": "Maximum",
        "mean": "Mean",
        "std": "Standard deviation",
    }
    return [
        Column(
            f"{name}_{statistic}_{unit}",
            "float" if statistic in ("mean", "std") else "int",
            unit.replace("us", "µs"),
            f"{labels[statistic]} of {series}",
            f"{v4_prefix} {statistic.title()}",
        )
        for statistic in order.split()
    ]


def _define_bulks(side: str, direction: str) -> list[Column]:
    """Return the bulk columns with the prefix `side`, which describe `direction`."""
    v4 = side.title()
    return [
        Column(f"{side}_bulk_mean_bytes", "float", "bytes", f"Payload per {direction} bulk", f"{v4} Bytes/Bulk Avg"),
        Column(f"{side}_bulk_mean_packets", "float", "packets", f"Packets per {direction} bulk", f"{v4} Packet/Bulk Avg"),
        Column(f"{side}_bulk_bytes_per_s", "float", "bytes/s", f"Payload rate within {direction} bulks", f"{v4} Bulk Rate Avg"),
    ]  # fmt: skip


def _define_host_count(count: HostCount) -> Column:
    """Return the column of the host context's `count`."""
    if count.is_fraction:
        return Column(count.name, "float", "0 to 1", count.meaning)
    unit = {PEERS: "hosts", PORTS: "ports"}.get(count.statistic, "flows")
    return Column(count.name, "int", "claims" if "_arp_" in count.name else unit, count.meaning)


# fmt: off
_LEADING_CONTEXT = (
    Column("timestamp", "time", "UTC", "Time of the first packet", "Timestamp"),
    Column("capture", "text", "", "Path of the file that holds the first packet"),
    Column("src_ip", "text", "", "Address of the side that opened the flow", "Src IP"),
    Column("src_port", "int", "", "Its port, or 0 where there is none", "Src Port"),
    Column("dst_ip", "text", "", "Address of the other side", "Dst IP"),
    Column("dst_port", "int", "", "Its port, or 0 where there is none", "Dst Port"),
    Column("end_reason", "text", "", "Why the flow ended"),
)
_TRAILING_CONTEXT = (
    Column("src_mac", "text", "", "MAC address from which the source's packets came, or null"),
    Column("dst_mac", "text", "", "The same for the destination; if it sent nothing, the MAC address that was sent to"),
    Column("outer_src_ip", "text", "", "Address of the tunnel's end on the source's side, or null"),
    Column("outer_dst_ip", "text", "", "Address of the tunnel's end on the destination's side, or null"),
    Column("outer_protocol", "int", "", "IP protocol number of the tunnel, or 0"),
    Column("arp_conflict_mac", "text", "", "MAC address that, in this ARP flow, took an IP address from its first known owner, or null"),
)

# CICFlowMeter v4's features, in its order.
_V4_FEATURES = (
    Column("protocol", "int", "", f"IP protocol number, or {ARP} for ARP", "Protocol"),
    Column("duration_us", "int", "µs", "Time from the first packet to the last", "Flow Duration"),
    Column("fwd_packets", "int", "packets", "Packets from the source", "Total Fwd Packet"),
    Column("bwd_packets", "int", "packets", "Packets from the destination", "Total Bwd packets"),
    Column("fwd_payload_bytes", "int", "bytes", "Forward payload", "Total Length of Fwd Packet"),
    Column("bwd_payload_bytes", "int", "bytes", "Backward payload", "Total Length of Bwd Packet"),
    *_define_statistics("fwd_payload", "bytes", "forward payload sizes", "Fwd Packet Length", "max min mean std"),
    *_define_statistics("bwd_payload", "bytes", "backward payload sizes", "Bwd Packet Length", "max min mean std"),
    Column("payload_bytes_per_s", "float", "bytes/s", "Payload divided by the duration", "Flow Bytes/s"),
    Column("packets_per_s", "float", "packets/s", "Packets divided by the duration", "Flow Packets/s"),
    *_define_statistics("iat", "us", "the packet inter-arrival times", "Flow IAT", "mean std max min"),
    *_define_statistics("fwd_iat", "us", "the forward inter-arrival times", "Fwd IAT", "total mean std max min"),
    *_define_statistics("bwd_iat", "us", "the backward inter-arrival times", "Bwd IAT", "total mean std max min"),
    Column("fwd_psh_packets", "int", "packets", "Forward packets with PSH", "Fwd PSH Flags"),
    Column("bwd_psh_packets", "int", "packets", "Backward packets with PSH", "Bwd PSH Flags"),
    Column("fwd_urg_packets", "int", "packets", "Forward packets with URG", "Fwd URG Flags"),
    Column("bwd_urg_packets", "int", "packets", "Backward packets with URG", "Bwd URG Flags"),
    Column("fwd_header_bytes", "int", "bytes", "Sum of forward transport headers", "Fwd Header Length"),
    Column("bwd_header_bytes", "int", "bytes", "Sum of backward transport headers", "Bwd Header Length"),
    Column("fwd_packets_per_s", "float", "packets/s", "Forward packets divided by the duration", "Fwd Packets/s"),
    Column("bwd_packets_per_s", "float", "packets/s", "Backward packets divided by the duration", "Bwd Packets/s"),
    *_define_statistics("payload", "bytes", "all payload sizes", "Packet Length", "min max mean std"),
    Column("payload_variance_bytes2", "float", "bytes²", "Variance of all payload sizes", "Packet Length Variance"),
    *(
        Column(f"{flag.lower()}_packets", "int", "packets", f"Packets with {flag}", f"{flag} Flag Count")
        for flag in ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "CWR", "ECE")
    ),
    Column("down_up_ratio", "float", "ratio", "Backward packets per forward packet", "Down/Up Ratio"),
    Column("segment_mean_bytes", "float", "bytes", "Equals `payload_mean_bytes`, except in v4", "Average Packet Size"),
    Column("fwd_segment_mean_bytes", "float", "bytes", "Equals `fwd_payload_mean_bytes`", "Fwd Segment Size Avg"),
    Column("bwd_segment_mean_bytes", "float", "bytes", "Equals `bwd_payload_mean_bytes`", "Bwd Segment Size Avg"),
    *_define_bulks("fwd", "forward"),
    *_define_bulks("bwd", "backward"),
    Column("fwd_subflow_packets", "float", "packets", "Forward packets per subflow", "Subflow Fwd Packets"),
    Column("fwd_subflow_bytes", "float", "bytes", "Forward payload per subflow", "Subflow Fwd Bytes"),
    Column("bwd_subflow_packets", "float", "packets", "Backward packets per subflow", "Subflow Bwd Packets"),
    Column("bwd_subflow_bytes", "float", "bytes", "Backward payload per subflow", "Subflow Bwd Bytes"),
    Column("fwd_init_window_bytes", "int", "bytes", "Unscaled TCP window of the first forward packet", "FWD Init Win Bytes"),
    Column("bwd_init_window_bytes", "int", "bytes", "Unscaled TCP window of the first backward packet", "Bwd Init Win Bytes"),
    Column("fwd_data_packets", "int", "packets", "Forward packets with payload", "Fwd Act Data Pkts"),
    Column("fwd_header_min_bytes", "int", "bytes", "Minimum forward transport header", "Fwd Seg Size Min"),
    *_define_statistics("active", "us", "the active periods", "Active", "mean std max min"),
    *_define_statistics("idle", "us", "the idle periods", "Idle", "mean std max min"),
)

_EXTRA_FEATURES = (
    Column("fwd_rst_packets", "int", "packets", "Forward packets with RST"),
    Column("bwd_rst_packets", "int", "packets", "Backward packets with RST"),
    Column("bwd_data_packets", "int", "packets", "Backward packets with payload"),
    Column("bwd_header_min_bytes", "int", "bytes", "Minimum backward transport header"),
    Column("icmp_type", "int", "", "ICMP or ICMPv6 type of the first packet, else -1"),
    Column("icmp_code", "int", "", "ICMP or ICMPv6 code of the first packet, else -1"),
    Column("arp_operation", "int", "", "1 if the first packet is an ARP request, 2 if a reply, else 0"),
)

_ENDPOINT_FEATURES = (
    Column("src_cast", "int", "code", "0 if the source address is unicast, 1 if multicast, 2 if broadcast"),
    Column("dst_cast", "int", "code", "The same for the destination address"),
    Column("src_private", "int", "0 or 1", "The source address is private"),
    Column("dst_private", "int", "0 or 1", "The destination address is private"),
    Column("service_class", "int", "code", "Class of service, from the ports and the first bytes"),
    Column("src_reflector_port", "int", "0 or 1", "The flow is UDP from the port of a service that is abused for amplification"),
    Column("tcp_state", "int", "code", "State of the TCP connection"),
    Column("unsolicited_syn_ack", "int", "0 or 1", "The destination sent only SYN+ACK, and the source nothing or only RST"),
)

_MESSAGE_FEATURES = (
    Column("dns_queries", "int", "messages", "DNS queries"),
    Column("dns_name_max_bytes", "int", "bytes", "Length of the longest queried name"),
    Column("dns_label_max_bytes", "int", "bytes", "Length of the longest label of a queried name"),
    Column("dns_name_entropy", "float", "bits", "Highest Shannon entropy per character of a queried name, ignoring dots and letter case"),
    Column("dns_unusual_queries", "int", "messages", "Queries of a type other than A, AAAA, NS, SOA, PTR, SRV, NAPTR, DS, SVCB and HTTPS"),
    Column("dns_subdomain_changes", "int", "messages", "Queries for another name than the previous query's, with the same last two labels"),
    Column("dns_failures", "int", "messages", "DNS responses with an error code"),
    Column("mqtt_connects", "int", "messages", "MQTT CONNECT messages"),
    Column("mqtt_refusals", "int", "messages", "MQTT CONNACK messages with an error code"),
    Column("mqtt_publishes", "int", "messages", "MQTT PUBLISH messages"),
    Column("coap_requests", "int", "messages", "CoAP requests"),
    Column("coap_errors", "int", "messages", "CoAP responses of class 4 or 5"),
    Column("modbus_writes", "int", "messages", "Modbus requests with function code 5, 6, 15, 16, 21, 22 or 23"),
    Column("modbus_exceptions", "int", "messages", "Modbus exception responses"),
    Column("http_requests", "int", "messages", "Packets that start with an HTTP method"),
    Column("login_failures", "int", "messages", "FTP 530, SMTP 535, HTTP and RTSP 401, MQTT refusals, and Telnet text with `incorrect` or `failed`"),
    Column("icmp_echo_max_bytes", "int", "bytes", "Maximum payload of an echo request or reply"),
    Column("icmp_echo_size_changes", "int", "packets", "Echo requests whose size differs from the previous request's"),
    Column("icmp_echo_mismatches", "int", "packets", "Replies to the latest echo request that differ from it in size or in the first 32 bytes"),
    Column("arp_conflict_packets", "int", "packets", "ARP packets of this flow that moved an address to another MAC"),
    Column("arp_unsolicited_replies", "int", "packets", "ARP replies without an outstanding request from the other side"),
    Column("arp_announcements", "int", "packets", "ARP packets whose sender and target addresses are equal"),
    Column("arp_shared_mac", "int", "0 or 1", "One MAC address claimed both of the ARP flow's addresses"),
)

VOLUME_FEATURES = tuple(
    Column(f"{side}_peak_{unit}_{seconds}s", "int", unit, f"{amount} of all flows {flows} in about {seconds} s")
    for side, flows in (("src", "from the source"), ("dst", "to the destination"))
    for seconds in WINDOWS_S[: MEDIUM + 1]
    for unit, amount in (("packets", "Forward packets"), ("bytes", "Forward payload"))
)
# fmt: on

CONTEXT = (*_LEADING_CONTEXT, *_TRAILING_CONTEXT)
FLOW_FEATURES = (*_V4_FEATURES, *_EXTRA_FEATURES)
HOST_FEATURES = tuple(map(_define_host_count, HOST_COLUMNS))
PROTOCOL_FEATURES = (*_ENDPOINT_FEATURES, *_MESSAGE_FEATURES)
FEATURES = (*FLOW_FEATURES, *HOST_FEATURES, *VOLUME_FEATURES, *PROTOCOL_FEATURES)
# Add columns at the end, because programs that read CSV may rely on the positions.
COLUMNS = (*_LEADING_CONTEXT, *FEATURES, *_TRAILING_CONTEXT)
ADDRESS_COLUMNS = (
    "src_ip",
    "dst_ip",
    "src_mac",
    "dst_mac",
    "outer_src_ip",
    "outer_dst_ip",
    "arp_conflict_mac",
)

# Maps CICFlowMeter v4's column names to iotctl's.
FROM_CICFLOWMETER = {column.cicflowmeter: column.name for column in COLUMNS if column.cicflowmeter}
