"""The list of scenarios. A new behaviour or attack is one function and one line here."""

from collections.abc import Callable
from typing import NamedTuple

from iotctl.simulation.attacks import (
    amplification,
    arp_spoof,
    bruteforce,
    flood,
    scan,
    slow_dos,
    tunnel,
)
from iotctl.simulation.benign import devices, infrastructure, naming, users
from iotctl.simulation.site import Site

BENIGN = "benign"


class Scenario(NamedTuple):
    """`generate` adds one episode of class `label`. `frequency` is the mean count for each site."""

    label: str
    generate: Callable[[Site], None]
    frequency: float


SCENARIOS = (
    Scenario(BENIGN, infrastructure.resolve_addresses, 1),
    Scenario(BENIGN, infrastructure.retry_absent_hosts, 0.4),
    Scenario(BENIGN, infrastructure.announce_address, 0.3),
    Scenario(BENIGN, infrastructure.lease_address, 0.4),
    Scenario(BENIGN, infrastructure.move_address, 0.7),
    Scenario(BENIGN, infrastructure.maintain_groups, 0.5),
    Scenario(BENIGN, infrastructure.send_routing_messages, 0.15),
    Scenario(BENIGN, infrastructure.carry_vpn, 0.15),
    Scenario(BENIGN, infrastructure.route_through_gre, 0.08),
    Scenario(BENIGN, infrastructure.synchronize_clocks, 0.6),
    Scenario(BENIGN, infrastructure.monitor_by_ping, 0.6),
    Scenario(BENIGN, infrastructure.trace_route, 0.1),
    Scenario(BENIGN, infrastructure.check_services, 0.25),
    Scenario(BENIGN, infrastructure.poll_snmp, 0.15),
    Scenario(BENIGN, naming.look_up_names, 1.2),
    Scenario(BENIGN, naming.crawl_names, 0.3),
    Scenario(BENIGN, naming.retry_resolvers, 0.25),
    Scenario(BENIGN, naming.announce_services, 0.5),
    Scenario(BENIGN, naming.search_ssdp, 0.4),
    Scenario(BENIGN, naming.broadcast_discovery, 0.5),
    Scenario(BENIGN, devices.call_cloud, 0.8),
    Scenario(BENIGN, devices.keep_alive, 0.7),
    Scenario(BENIGN, devices.publish_mqtt, 0.4),
    Scenario(BENIGN, devices.report_mqtt, 0.2),
    Scenario(BENIGN, devices.share_hub, 0.25),
    Scenario(BENIGN, devices.retry_stale_password, 0.15),
    Scenario(BENIGN, devices.request_coap, 0.2),
    Scenario(BENIGN, devices.poll_modbus, 0.3),
    Scenario(BENIGN, devices.exchange_cyclic_data, 0.3),
    Scenario(BENIGN, devices.poll_with_new_connections, 0.6),
    Scenario(BENIGN, devices.send_telemetry, 0.3),
    Scenario(BENIGN, devices.retry_dead_service, 0.6),
    Scenario(BENIGN, devices.stream_video, 0.3),
    Scenario(BENIGN, devices.download_firmware, 0.3),
    Scenario(BENIGN, devices.share_files, 0.1),
    Scenario(BENIGN, devices.traverse_nat, 0.3),
    Scenario(BENIGN, users.browse_web, 0.7),
    Scenario(BENIGN, users.serve_clients, 0.3),
    Scenario(BENIGN, users.serve_names, 0.15),
    Scenario(BENIGN, users.end_stale_connections, 0.5),
    Scenario(BENIGN, users.administer_hosts, 0.6),
    Scenario("scan", scan.scan_tcp_ports, 0.28),
    Scenario("scan", scan.scan_udp_ports, 0.1),
    Scenario("scan", scan.scan_protocols, 0.03),
    Scenario("scan", scan.sweep_tcp, 0.08),
    Scenario("scan", scan.sweep_udp, 0.06),
    Scenario("scan", scan.sweep_ping, 0.07),
    Scenario("scan", scan.sweep_arp, 0.09),
    Scenario("scan", scan.scan_internet, 0.08),
    Scenario("flood", flood.flood_syn, 0.12),
    Scenario("flood", flood.flood_tcp_flags, 0.05),
    Scenario("flood", flood.flood_udp, 0.08),
    Scenario("flood", flood.flood_dns, 0.02),
    Scenario("flood", flood.flood_socket, 0.3),
    Scenario("flood", flood.flood_icmp, 0.18),
    Scenario("flood", flood.flood_gre, 0.05),
    Scenario("flood", flood.flood_http, 0.05),
    Scenario("flood", flood.flood_mqtt, 0.18),
    Scenario("flood", flood.flood_requests, 0.07),
    Scenario("amplification", amplification.reflect_udp, 0.18),
    Scenario("amplification", amplification.reflect_syn_ack, 0.05),
    Scenario("slow-dos", slow_dos.hold_http, 0.1),
    Scenario("slow-dos", slow_dos.read_slowly, 0.02),
    Scenario("slow-dos", slow_dos.hold_mqtt, 0.08),
    Scenario("slow-dos", slow_dos.hold_idle, 0.03),
    Scenario("bruteforce", bruteforce.guess_ssh, 0.25),
    Scenario("bruteforce", bruteforce.guess_telnet, 0.06),
    Scenario("bruteforce", bruteforce.guess_ftp, 0.06),
    Scenario("bruteforce", bruteforce.guess_http, 0.1),
    Scenario("bruteforce", bruteforce.guess_mqtt, 0.12),
    Scenario("arp-spoof", arp_spoof.forge_replies, 0.7),
    Scenario("arp-spoof", arp_spoof.forge_requests, 0.15),
    Scenario("tunnel", tunnel.tunnel_dns, 0.45),
    Scenario("tunnel", tunnel.tunnel_icmp, 0.2),
)
