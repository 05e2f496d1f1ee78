"""Address management, time, routing and network monitoring."""

import numpy as np

from iotctl.capture.protocols import ACK, ARP, ARP_REPLY, ARP_REQUEST, ESP, ICMP, IGMP, RST, SYN
from iotctl.simulation import messages
from iotctl.simulation.conversations import open_portless, open_tcp, open_udp
from iotctl.simulation.messages import build_filler, draw_messages
from iotctl.simulation.site import BROADCAST, Site, parse_address
from iotctl.simulation.traffic import TIME_EXCEEDED, Message

ALL_NODES, ALL_ROUTERS = parse_address("224.0.0.1"), parse_address("224.0.0.2")
ROUTER_SOLICITATION, NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT = 0x8500, 0x8700, 0x8800
EXPERIMENTAL_PROTOCOL = 253


def resolve_addresses(site: Site) -> None:
    """Hosts ask by ARP for the gateway or a server, or the reverse, as cache entries expire."""
    random = site.random
    hub = site.gateway if random.draw_boolean(0.6) else site.draw_host()
    hosts = site.draw_hosts(40, hub)
    period = random.draw_scale(10, 600)
    spread = period if random.draw_boolean(0.7) else 1  # a poller contacts all hosts at once
    times = random.arrays.uniform(0, spread, len(hosts))
    count = min(int(site.duration / period) + 1, random.draw_count(3, 30))
    open_portless(site, ARP, times, hosts, hub).sample(0.7).exchange_messages((), (), count, period)
    times = times + random.random() * period
    answered, unanswered = open_portless(site, ARP, times, hub, hosts).split(random.uniform(0.7, 1))
    answered.exchange_messages((), (), count, period)
    unanswered.send(count=3, interval=1)


def retry_absent_hosts(site: Site) -> None:
    """A host keeps asking by ARP for a few hosts that are switched off."""
    random = site.random
    targets = random.draw_subset(site.subnet, random.draw_count(1, 10))
    times = site.draw_start() + random.arrays.uniform(0, random.draw_scale(0.1, 60), len(targets))
    asker = site.draw_peer(0, 1)
    open_portless(site, ARP, times, asker, targets).send(
        count=random.draw_count(3, 400), interval=random.draw_scale(0.5, 20)
    )


def announce_address(site: Site) -> None:
    """A host repeats a gratuitous ARP request or reply for its own address."""
    random, host = site.random, site.draw_peer(0, 1)
    open_portless(site, ARP, site.draw_start(), host, host).send(
        control=random.choice((ARP_REQUEST, ARP_REPLY)),
        count=random.draw_count(1, 60),
        interval=random.draw_scale(1, 60),
    )


def lease_address(site: Site) -> None:
    """A host obtains a DHCP lease, probes for the address and announces it."""
    random, host = site.random, site.draw_host()
    start = site.draw_start()
    open_udp(site, start, 0, BROADCAST, 67, 68).send(
        messages.DHCP_REQUEST, count=random.draw_count(2, 20), interval=random.draw_scale(0.1, 4)
    )
    offers = open_udp(site, start + 0.05, site.gateway, random.choice((host, BROADCAST)), 68, 67)
    offers.send(messages.DHCP_RESPONSE, count=2, interval=0.1)
    open_portless(site, ARP, start + 0.3, 0, host).send(count=3, interval=0.5)
    open_portless(site, ARP, start + 2, host, host).send(count=2, interval=2)
    renewal = open_udp(site, start + random.draw_scale(30, 1800), host, site.gateway, 67, 68)
    renewal.exchange_messages(messages.DHCP_REQUEST, messages.DHCP_RESPONSE)


def move_address(site: Site) -> None:
    """An address moves to another MAC: a DHCP lease is reassigned, or a standby takes over."""
    random = site.random
    unused = np.setdiff1d(site.subnet, [site.gateway, *site.hosts])
    if len(unused) < 2:
        return
    address, successor = random.draw_subset(unused, 2).tolist()
    start = random.random() * site.duration / 2
    open_portless(site, ARP, start, address, site.gateway).exchange_messages((), ())
    start += random.draw_scale(1, site.duration / 2)
    if random.draw_boolean(0.7):
        announcements = open_portless(site, ARP, start, address, address)
        announcements.set_fields(client_impostor=successor).send(
            control=ARP_REPLY if random.draw_boolean(0.2) else ARP_REQUEST,
            count=random.randint(1, 5),
            interval=random.draw_scale(0.1, 2),
        )
    peers = np.append(site.draw_hosts(6), site.gateway)
    times = start + random.draw_scales(0.01, 60, len(peers))
    outgoing, incoming = random.draw_mask(0.6, len(peers)), random.draw_mask(0.6, len(peers))
    requests = open_portless(site, ARP, times[outgoing], address, peers[outgoing])
    requests.set_fields(client_impostor=successor).exchange_messages(
        (), (), random.randint(1, 4), 20
    )
    requests = open_portless(site, ARP, times[incoming] + 5, peers[incoming], address)
    requests.set_fields(server_impostor=successor).exchange_messages(
        (), (), random.randint(1, 4), 20
    )


def maintain_groups(site: Site) -> None:
    """Hosts send IGMP reports or, in IPv6, router and neighbour discovery messages."""
    random, hosts = site.random, site.draw_hosts(20)
    times = site.draw_start() + random.draw_scales(0.01, 120, len(hosts))
    count, interval = random.draw_count(1, 12), random.draw_scale(0.5, 120)
    if not site.is_ipv6:
        report = messages.build_exact(bytes.fromhex("160009fde0000002"))
        open_portless(site, IGMP, times, hosts, ALL_ROUTERS).send(report, None, count, interval)
        return
    target = [Message(b"\xfd", 16)]
    open_portless(site, ICMP, times, hosts, ALL_ROUTERS).send((), ROUTER_SOLICITATION, 3, 4)
    neighbours = open_portless(
        site, ICMP, times + 1, hosts, random.choice((site.gateway, ALL_NODES))
    )
    neighbours.send(target, NEIGHBOUR_SOLICITATION, count, interval)
    open_portless(site, ICMP, times + 1.01, site.gateway, hosts).sample(0.7).send(
        target, NEIGHBOUR_ADVERTISEMENT, count, interval
    )


def send_routing_messages(site: Site) -> None:
    """A router sends heartbeats to a group in an IP protocol of its own."""
    random = site.random
    heartbeats = open_portless(
        site, EXPERIMENTAL_PROTOCOL, site.draw_start(), site.gateway, ALL_ROUTERS
    )
    payloads = draw_messages(random, build_filler, 12, 200)
    heartbeats.send(payloads, count=random.draw_count(1, 300), interval=random.draw_scale(0.2, 30))


def carry_vpn(site: Site) -> None:
    """Two hosts exchange IPsec packets, directly or over UDP."""
    random, start = site.random, site.draw_start()
    host, peer = site.draw_pair(0.1)
    if random.draw_boolean(0.5):
        vpn = open_portless(site, ESP, start, host, peer)
    else:
        vpn = open_udp(site, start, host, peer, 4500, 4500)
    outbound, inbound = (draw_messages(random, messages.build_esp, 60, 1400) for _ in range(2))
    vpn.exchange_messages(
        outbound, inbound, random.draw_count(5, 1500), random.draw_scale(0.003, 20)
    )


def route_through_gre(site: Site) -> None:
    """Two routers carry the ordinary traffic of a branch office in a GRE tunnel."""
    random = site.random
    site.is_ipv6 = False
    times = site.draw_burst_times(0.1, 30, random.draw_count(10, 400))
    clients = random.draw_items(site.draw_hosts(30), len(times))
    servers = random.draw_items(site.draw_remote_hosts(random.draw_count(1, 30)), len(times))
    inner = open_udp(site, times, clients, servers, site.draw_port())
    inner.set_fields(tunnel_source=site.gateway, tunnel_destination=site.draw_peer(0, 0))
    requests, responses = (draw_messages(random, build_filler, 20, 1200) for _ in range(2))
    inner.exchange_messages(requests, responses, random.draw_counts(1, 4, len(times)), 0.5)


def synchronize_clocks(site: Site) -> None:
    """A host polls one or several NTP servers."""
    random, host = site.random, site.draw_host()
    servers = site.draw_remote_hosts(random.draw_count(1, 12))
    if random.draw_boolean(0.2):
        servers = np.array([site.gateway])
    times = site.draw_periodic_times(2, 1024, 12).repeat(len(servers))
    times += random.draw_scales(0.001, 2, len(times))
    port = 123 if random.draw_boolean(0.4) else None
    ntp = open_udp(site, times, host, np.resize(servers, len(times)), 123, port)
    answered, unanswered = ntp.split(random.choice((1, 1, 0.8, 0)))
    answered.exchange_messages(
        messages.NTP_REQUEST, messages.NTP_RESPONSE, random.draw_count(1, 6), 2
    )
    unanswered.send(messages.NTP_REQUEST)


def monitor_by_ping(site: Site) -> None:
    """A host pings its gateway, remote hosts or a list of local hosts, most of which are up."""
    random, monitor = site.random, site.draw_peer(0, 0.9)
    targets = site.draw_hosts(40, monitor)
    if random.draw_boolean(0.5):
        targets = np.append(site.draw_remote_hosts(random.randint(0, 4)), site.draw_peer(monitor))
    interval = random.choice((0.2, 1, 1, random.draw_scale(1, 300)))
    count = random.draw_count(1, 1500 // len(targets))
    size = random.choice((56, 56, 32, 0, random.draw_count(4, 1472)))
    times = site.draw_start() + random.draw_scales(0.001, interval, len(targets))
    pings = open_portless(site, ICMP, times, monitor, targets)
    answered, unanswered = pings.split(1 if len(targets) > 5 and random.draw_boolean(0.5) else 0.8)
    answered.exchange_messages([build_filler(size)], [build_filler(size)], count, interval)
    unanswered.send([build_filler(size)], count=count, interval=interval)


def trace_route(site: Site) -> None:
    """A host runs traceroute: UDP probes to consecutive ports, and errors from the routers."""
    random = site.random
    host, target = site.draw_pair(0)
    hop_count = random.randint(4, 14)
    times = site.draw_burst_times(1, 500, 3 * hop_count)
    probes = open_udp(site, times, host, target, 33434 + np.arange(len(times)))
    probes.send([build_filler(random.choice((24, 32)))])
    routers = site.draw_remote_hosts(hop_count).repeat(3)
    open_portless(site, ICMP, probes.times, routers, host).sample(0.8).send(
        messages.QUOTED_DATAGRAM, TIME_EXCEEDED
    )


def check_services(site: Site) -> None:
    """A monitor connects to a few services at each interval, and closes without a request."""
    random, monitor = site.random, site.draw_host()
    servers = site.draw_hosts(8, monitor)
    ports = random.draw_items((22, 23, 80, 443, 502, 554, 1883, site.draw_port()), len(servers))
    times = site.draw_periodic_times(10, 300, 120 // len(servers)).repeat(len(servers))
    times += random.draw_scales(0.001, 5, len(times))
    checks = open_tcp(
        site, times, monitor, np.resize(servers, len(times)), np.resize(ports, len(times))
    )
    is_up = np.resize(random.draw_mask(0.9, len(servers)), len(times))
    checks.select(~is_up).refuse_connection()
    if random.draw_boolean(0.8):
        checks.select(is_up).connect().close()
    else:
        checks.select(is_up).send(control=SYN).send_reply(control=SYN | ACK).send(control=RST)


def poll_snmp(site: Site) -> None:
    """A manager walks the SNMP tables of several devices."""
    random, manager = site.random, site.draw_host()
    agents = site.draw_hosts(20, manager)
    times = site.draw_periodic_times(10, 300, 100 // len(agents)).repeat(len(agents))
    polls = open_udp(site, times, manager, np.resize(agents, len(times)), 161)
    polls.wait(random.draw_scales(0.001, 3, len(times))).exchange_messages(
        draw_messages(random, messages.build_snmp, 50, 200),
        draw_messages(random, lambda size: messages.build_snmp(size, True), 50, 1400),
        random.draw_count(1, 15),
        0.02,
    )
