"""Port scans and host sweeps."""

import numpy as np

from iotctl.capture.protocols import ACK, ARP, FIN, ICMP, PSH, RST, SYN, URG
from iotctl.simulation import dialogues, messages
from iotctl.simulation.conversations import Conversations, open_portless, open_tcp, open_udp
from iotctl.simulation.messages import build_filler
from iotctl.simulation.sampler import Integers, Seconds
from iotctl.simulation.site import UNASSIGNED_PORTS, Site

MIN_RATE, MAX_RATE = 0.05, 5000
POPULAR_PORTS = np.array(
    [
        *(21, 22, 23, 25, 53, 80, 81, 102, 110, 111, 123, 135, 137, 139, 143, 161, 443, 445, 500),
        *(502, 554, 993, 1433, 1883, 1900, 2323, 3306, 3389, 5353, 5555, 5683, 5900, 7547, 8080),
    ]
)
PROBE_FLAGS = (*[SYN] * 8, ACK, ACK, FIN, 0, FIN | PSH | URG, FIN | ACK)
# Wireshark has no dissector for these, so it accepts an empty payload.
UNASSIGNED_PROTOCOLS = np.r_[146:173, 174:224, 225:253]


def _draw_probe_times(site: Site, max_count: int) -> Seconds:
    """Return the times of at most `max_count` probes: mostly fast, at times a few a minute."""
    if site.random.draw_boolean(0.25):
        return site.draw_attack_times(MIN_RATE, 3, min(max_count, 300))
    return site.draw_attack_times(3, MAX_RATE, max_count)


def _draw_port_probes(site: Site) -> tuple[Seconds, int, Integers, Integers]:
    """Return the times, the scanner, the targets and the ports of a scan of one or a few hosts."""
    random = site.random
    scanner, target = site.draw_attacker_and_victim()
    targets = site.draw_hosts(8, scanner) if random.draw_boolean(0.3) else np.array([target])
    times = _draw_probe_times(site, random.draw_count(30, 1500))
    highest_port = random.choice((1024, 10_000, 65_535))
    ports = random.draw_integers(1, highest_port, len(times))
    if random.draw_boolean(0.3):
        ports = np.arange(len(times)) + random.choice((1, random.randrange(1, 60_000)))
    elif random.draw_boolean(0.7):
        ports = np.append(random.draw_subset(POPULAR_PORTS, len(POPULAR_PORTS)), ports)
    # Each port is probed on every target, and again from another source port if it is silent.
    repeats = len(targets) * random.choice((1, 1, 1, 2, 3))
    return times, scanner, np.resize(targets, len(times)), ports.repeat(repeats)[: len(times)]


def _draw_source_ports(site: Site) -> Integers | None:
    """Return the one source port of a raw-socket scanner, or None for ephemeral ports."""
    return site.draw_client_ports(1) if site.random.draw_boolean(0.5) else None


def _probe_tcp(probes: Conversations, open_probability: float, closed_probability: float) -> None:
    """Send probes of one kind. Of the ports that are not open, the rest are filtered."""
    random = probes.site.random
    flags = random.choice(PROBE_FLAGS)
    opened, others = probes.split(open_probability if flags == SYN else 0)
    closed, filtered = others.split(closed_probability)
    filtered.send(control=flags, count=random.choice((1, 1, 1, 2, 3)), interval=1)
    for _ in range(random.choice((1, 1, 1, 1, 3))):  # Windows repeats a refused SYN
        closed.send(control=flags).send_reply(control=RST if flags & ACK else RST | ACK).wait(0.5)
    if random.draw_boolean(0.6):
        opened.send(control=SYN).send_reply(control=SYN | ACK).send(control=RST)
    else:
        opened.connect().close()


def scan_tcp_ports(site: Site) -> None:
    """Probe many TCP ports with SYN, connect, ACK, FIN, NULL, Xmas or Maimon probes."""
    random = site.random
    times, scanner, targets, ports = _draw_port_probes(site)
    probes = open_tcp(site, times, scanner, targets, ports, _draw_source_ports(site))
    if not site.is_ipv6 and random.draw_boolean(0.05):
        probes.set_fields(tunnel_source=site.draw_peer(0, 0), tunnel_destination=site.gateway)
    _probe_tcp(probes, random.draw_scale(0.002, 0.1), random.choice((0, 0.05, 0.5, 1, 1)))
    if random.draw_boolean(0.4):  # to measure loss, a scanner keeps probing a port that answered
        step = max(len(times) // random.draw_count(5, 80), 10)
        repeats = open_tcp(
            site, times[step::step], scanner, targets[:1], site.draw_port(22, 80, 443)
        )
        _probe_tcp(repeats, 1, 1)


def scan_udp_ports(site: Site) -> None:
    """Probe many UDP ports. The target limits the rate of its ICMP errors."""
    random = site.random
    times, scanner, targets, ports = _draw_port_probes(site)
    payloads = []
    if random.draw_boolean(0.4):
        ports = UNASSIGNED_PORTS[ports % len(UNASSIGNED_PORTS)]
        payloads = messages.draw_messages(random, build_filler, 1, 300)
    probes = open_udp(site, times, scanner, targets, ports, _draw_source_ports(site))
    probes.send(payloads, count=random.choice((1, 1, 2)), interval=1)
    probes.sample(random.choice((0, 0.05, 1))).report_unreachable()


def scan_protocols(site: Site) -> None:
    """Send an empty packet of each of many IP protocols to one host."""
    times = site.draw_attack_times(1, MAX_RATE, len(UNASSIGNED_PROTOCOLS))
    probes = open_portless(site, 0, times, *site.draw_attacker_and_victim())
    probes.set_fields(protocol=site.random.draw_subset(UNASSIGNED_PROTOCOLS, len(times)))
    probes.send(count=site.random.randint(1, 2), interval=1)


def _draw_sweep(site: Site, local_probability: float) -> tuple[Seconds, int, Integers]:
    """Return the times, the scanner and the targets of a sweep of a range of addresses."""
    random = site.random
    scanner = site.draw_peer(0, local_probability)
    targets = site.subnet[site.subnet != scanner]
    if random.draw_boolean(0.4):
        targets = random.arrays.permutation(targets)
    times = _draw_probe_times(site, random.choice((60, 126, 253, 253)))
    return times, scanner, targets[: len(times)]


def sweep_tcp(site: Site) -> None:
    """Probe one or a few TCP ports on every address of the network."""
    random = site.random
    times, scanner, targets = _draw_sweep(site, 0.7)
    for port in random.draw_subset(POPULAR_PORTS, random.draw_count(1, 3)).tolist():
        probes = open_tcp(site, times, scanner, targets, port, _draw_source_ports(site))
        _probe_tcp(probes, random.draw_scale(0.005, 0.1), random.choice((0, 0.1, 0.3, 0.9)))


def sweep_udp(site: Site) -> None:
    """Probe one UDP port on every address of the network."""
    random = site.random
    port, payloads = random.choice(
        (
            (site.draw_port(), []),
            (site.draw_port(), [build_filler(random.draw_count(1, 200))]),
            (161, [messages.build_snmp(60)]),
            (123, messages.NTP_REQUEST),
            (5683, [messages.build_coap(messages.COAP_GET, 21)]),
        )
    )
    probes = open_udp(site, *_draw_sweep(site, 0.7), port, _draw_source_ports(site))
    probes.send(payloads, count=random.randint(1, 3), interval=random.draw_scale(0.5, 20))
    probes.sample(random.choice((0, 0.1))).report_unreachable()


def sweep_ping(site: Site) -> None:
    """Send an echo request to every address of the network."""
    random = site.random
    probes = open_portless(site, ICMP, *_draw_sweep(site, 0.7))
    payloads = [build_filler(random.choice((0, 8, 32, 56)))]
    is_up = np.isin(probes.get_field("server"), site.hosts)
    probes.select(is_up).exchange_messages(payloads, payloads)
    probes.select(~is_up).send(payloads, None, random.randint(1, 3), random.draw_scale(0.1, 3))


def sweep_arp(site: Site) -> None:
    """Ask by ARP for every address of the network, once or continuously."""
    random = site.random
    times, scanner, targets = _draw_sweep(site, 1)
    probes = open_portless(site, ARP, times, scanner, targets)
    count, interval = random.randint(1, 3), random.draw_scale(0.1, 3)
    if random.draw_boolean(0.25):
        count, interval = random.draw_count(4, 120), max(np.ptp(times), random.draw_scale(1, 10))
    is_up = np.isin(targets, site.hosts)
    probes.select(is_up).exchange_messages((), (), count, interval)
    probes.select(~is_up).send(count=count, interval=interval)


def scan_internet(site: Site) -> None:
    """A bot probes random public addresses for Telnet or another service, and tries to log in."""
    random, bot = site.random, site.draw_host()
    times = site.draw_attack_times(0.2, 2000, random.draw_count(50, 1500))
    ports = random.choice(((23,), (23,) * 9 + (2323,), (22,), random.draw_subset(POPULAR_PORTS, 3)))
    probes = open_tcp(
        site,
        times,
        bot,
        site.draw_remote_hosts(len(times)),
        random.draw_items(ports, len(times)),
        _draw_source_ports(site),
    )
    answered, silent = probes.split(random.draw_scale(0.002, 0.15))
    silent.send(control=SYN, count=random.choice((1, 1, 2, 3, 6)), interval=1)
    is_telnet = answered.get_field("server_port") == 23
    dialogues.log_in_telnet(answered.select(is_telnet), 1, False).close()
    answered.select(~is_telnet).refuse_connection()
