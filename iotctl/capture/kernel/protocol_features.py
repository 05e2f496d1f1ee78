"""Compute the features that describe a flow's endpoints, service and messages."""

import numpy as np

from iotctl.capture.dtypes import FORWARD
from iotctl.capture.kernel.base import Record, kernel
from iotctl.capture.kernel.endpoints import get_cast, get_endpoint, get_protocol, is_private
from iotctl.capture.kernel.tcp import SYN_BIT, compute_tcp_state, is_unsolicited_syn_ack
from iotctl.capture.protocols import TCP, UDP
from iotctl.capture.services import (
    APPLICATION_CLASSES,
    CLASS_PORTS,
    REFLECTOR_PORTS,
    Application,
    ServiceClass,
)

# For each port: its class of service in the low bits, and REFLECTOR.
REFLECTOR = 0x80
PORT_PROPERTIES = np.zeros(1 << 16, np.uint8)
for service_class, ports in CLASS_PORTS.items():
    PORT_PROPERTIES[list(ports)] = service_class
PORT_PROPERTIES[list(REFLECTOR_PORTS)] |= REFLECTOR
CLASS_BY_APPLICATION = np.array([APPLICATION_CLASSES.get(each, 0) for each in Application])


@kernel
def classify_service(flow: Record, src_port: int, dst_port: int) -> int:
    """Return the `ServiceClass` of `flow`, from its payload, `dst_port` or `src_port`."""
    if flow.is_identified and flow.application != Application.TLS.value:
        return int(CLASS_BY_APPLICATION[flow.application])
    service_class: int = PORT_PROPERTIES[dst_port] & ~REFLECTOR
    if not service_class and not flow.sides[FORWARD].flag_counts[SYN_BIT]:
        # Without a SYN, the source may be the server.
        service_class = PORT_PROPERTIES[src_port] & ~REFLECTOR
    if not service_class and flow.is_identified:
        return ServiceClass.WEB.value
    return service_class


@kernel
def compute_protocol_features(flow: Record, row: Record) -> None:
    """Write the fields of `row` that are in `columns.PROTOCOL_FEATURES`."""
    protocol, messages = get_protocol(flow), flow.messages
    src_port, dst_port = get_endpoint(flow, True)[2], get_endpoint(flow, False)[2]
    row.src_cast, row.dst_cast = get_cast(flow, True), flow.dst_cast
    row.src_private, row.dst_private = is_private(flow, True), is_private(flow, False)
    row.service_class = classify_service(flow, src_port, dst_port)
    row.src_reflector_port = protocol == UDP and PORT_PROPERTIES[src_port] >= REFLECTOR
    row.tcp_state = compute_tcp_state(flow) if protocol == TCP else 0
    row.unsolicited_syn_ack = is_unsolicited_syn_ack(flow)

    row.dns_queries, row.dns_failures = messages.dns_queries, messages.dns_failures
    row.dns_name_max_bytes, row.dns_label_max_bytes = messages.dns_name_max, messages.dns_label_max
    row.dns_name_entropy = np.rint(messages.dns_name_entropy * 1e4) / 1e4
    row.dns_unusual_queries = messages.dns_unusual_queries
    row.dns_subdomain_changes = messages.dns_subdomain_changes
    row.mqtt_connects, row.mqtt_refusals = messages.mqtt_connects, messages.mqtt_refusals
    row.mqtt_publishes = messages.mqtt_publishes
    row.coap_requests, row.coap_errors = messages.coap_requests, messages.coap_errors
    row.modbus_writes, row.modbus_exceptions = messages.modbus_writes, messages.modbus_exceptions
    row.http_requests, row.login_failures = messages.http_requests, messages.login_failures
    row.icmp_echo_max_bytes = messages.echo_max_size
    row.icmp_echo_size_changes = messages.echo_size_changes
    row.icmp_echo_mismatches = messages.echo_mismatches
    row.arp_announcements, row.arp_shared_mac = messages.arp_announcements, messages.has_shared_mac
    row.arp_conflict_packets = messages.arp_conflicts
    row.arp_unsolicited_replies = messages.arp_unsolicited_replies
