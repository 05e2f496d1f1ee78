"""The traffic of people: browsing, use of local servers, and administration."""

import numpy as np

from iotctl.capture.protocols import ACK, ARP, FIN, ICMP, RST, SYN
from iotctl.simulation import dialogues, messages
from iotctl.simulation.benign.devices import use_hub
from iotctl.simulation.benign.naming import draw_questions
from iotctl.simulation.conversations import open_portless, open_tcp, open_udp
from iotctl.simulation.messages import build_filler, draw_messages
from iotctl.simulation.sampler import Seconds
from iotctl.simulation.site import Site


def _load_pages(site: Site, times: Seconds, host: int, server_count: int) -> None:
    """From `host`, look up names and open web connections at `times` to `server_count` servers."""
    random = site.random
    servers = random.draw_items(site.draw_remote_hosts(server_count), len(times))
    dns = open_udp(site, times - 0.05, host, site.draw_peer(host, 0.7), 53).sample(random.random())
    dialogues.resolve_names(dns, draw_questions(random, min(len(dns), 12) + 1), 0.05)
    is_plain = random.draw_mask(random.draw_scale(0.02, 0.9), len(times))
    plain = open_tcp(site, times[is_plain], host, servers[is_plain], 80).connect()
    dialogues.request_page(plain.sample(0.85)).close()
    secure = open_tcp(site, times[~is_plain], host, servers[~is_plain], 443)
    blocked, secure = secure.split(random.choice((0, 0.03, 0.25)))
    blocked.send(control=SYN, count=random.randint(1, 5), interval=1)
    dialogues.start_tls(secure).transfer_segments(
        [messages.build_tls_record(1400)], random.draw_counts(1, 12, len(secure)), 500, True
    )
    secure.sample(random.random()).wait(random.draw_scale(0.1, 200)).close()


def browse_web(site: Site) -> None:
    """A browser or a phone that wakes up opens tens to hundreds of connections in seconds."""
    count = site.random.draw_count(5, 250)
    times = site.draw_burst_times(0.3, 60, count)
    _load_pages(site, times, site.draw_host(), site.random.draw_count(max(1, count // 10), count))


def serve_clients(site: Site) -> None:
    """A local web server answers many requests of one or many clients."""
    random, server = site.random, site.draw_host()
    clients = site.draw_hosts(40, server)
    if random.draw_boolean(0.4):
        clients = site.draw_remote_hosts(random.draw_count(1, 100))
    # One client loads a page with its resources; many clients can sustain a high rate.
    count = random.draw_count(5, min(400, 60 * len(clients)))
    times = site.draw_burst_times(0.2, 30, count)
    ends = (random.draw_items(clients, count), server)
    if random.draw_boolean(0.5):
        tcp = dialogues.start_tls(open_tcp(site, times, *ends, site.draw_port(443)))
    else:
        tcp = open_tcp(site, times, *ends, site.draw_port(80, 8080)).connect()
        dialogues.request_page(tcp, random.draw_counts(1, 3, count), 0.2)
    tcp.wait(random.draw_scale(0.01, 30)).close()


def serve_names(site: Site) -> None:
    """The gateway answers the DNS queries of all hosts."""
    random = site.random
    times = site.draw_burst_times(0.5, 50, random.draw_count(20, 500))
    dns = open_udp(site, times, random.draw_items(site.hosts, len(times)), site.gateway, 53)
    dialogues.resolve_names(dns, draw_questions(random, 20), 0.1)


def end_stale_connections(site: Site) -> None:
    """Connections from before the capture end, or are probed and reset, at about the same time."""
    times = site.draw_burst_times(0.05, 200, site.random.draw_count(1, 25))
    _end_connections(site, times, site.draw_host())


def _end_connections(site: Site, times: Seconds, host: int) -> None:
    """At `times`, end or probe connections of `host` whose handshake was not captured."""
    random = site.random
    servers = random.draw_items(site.draw_remote_hosts(random.draw_count(1, 12)), len(times))
    tcp = open_tcp(site, times, host, servers, site.draw_port(80, 443, 443))
    from_server = random.draw_boolean(0.4)
    flags = random.choice((FIN | ACK, FIN | ACK, ACK, RST, RST | ACK))
    tcp.send(control=flags, count=random.draw_count(1, 8), interval=1, is_reply=from_server)
    if not flags & RST:
        tcp.sample(random.random()).send(
            control=random.choice((RST, ACK)), is_reply=not from_server
        )


def administer_hosts(site: Site) -> None:
    """An administrator logs in to a few hosts and works there, at times after a failed login."""
    random = site.random
    client = site.draw_peer(0, 0.8)
    times = site.draw_burst_times(0.003, 0.1, random.draw_count(1, 8))
    servers = random.draw_items(site.draw_hosts(5, client), len(times))
    log_in, port = random.choice(
        (
            *[(dialogues.log_in_ssh, site.draw_port(22))] * 3,
            (dialogues.log_in_telnet, 23),
            (dialogues.log_in_ftp, 21),
            (dialogues.log_in_http, 80),
        )
    )
    if random.draw_boolean(0.25):
        log_in(open_tcp(site, times[0] - 10, client, servers[:1], port), 1, False).close()
    session = log_in(open_tcp(site, times, client, servers, port), 1, True)
    count, interval = random.draw_counts(5, 300, len(times)), random.draw_scale(0.01, 5)
    if log_in is dialogues.log_in_ssh:
        commands = draw_messages(random, messages.build_ssh_packet, 36, 200)
        results = draw_messages(random, messages.build_ssh_packet, 36, 1400)
        session.exchange_messages(commands, results, count, interval)
    elif log_in is dialogues.log_in_telnet:
        session.exchange_messages(messages.TELNET_LINE, messages.TELNET_ACCEPTED, count, interval)
    elif log_in is dialogues.log_in_ftp:  # each file has a data connection to a new port
        data_times = site.draw_times(times[0] + 2, random.draw_scale(0.1, 10), int(count[0]) // 5)
        ports = site.draw_client_ports(len(data_times))
        files = open_tcp(site, data_times, client, servers[:1], ports).connect()
        files.transfer_segments([build_filler(1460)], random.draw_count(1, 20), 1000, True).close()
    session.close()


def continue_during_attack(site: Site, host: int, start: float, end: float) -> None:
    """`host`, an attacker or a victim, has its ordinary traffic from `start` to `end`."""
    random = site.random

    def draw_times() -> Seconds:
        return np.sort(random.arrays.uniform(start, end + 30, random.draw_count(1, 8)))

    if random.draw_boolean(0.15):
        use_hub(site, host, start - random.uniform(0, 30), end + 30)
    if random.draw_boolean(0.5):
        _load_pages(site, draw_times(), host, 3)
    _end_connections(site, draw_times(), host)
    pushes = open_tcp(site, draw_times(), host, site.draw_peer(host, 0), 443)
    pushes.send_reply(draw_messages(random, messages.build_tls_record, 24, 1400))
    pushes.sample(0.7).send(control=ACK)
    peer = site.draw_peer(host, 0.8)
    tcp = open_tcp(site, draw_times(), peer, host, site.draw_port(80, 8080)).connect()
    dialogues.request_page(tcp).close()
    ends = random.sample((host, site.draw_peer(host, 1)), 2)
    open_portless(site, ARP, draw_times(), *ends).exchange_messages((), ())
    if random.draw_boolean(0.3):
        echo = [build_filler(56)]
        open_portless(site, ICMP, draw_times(), *ends).exchange_messages(echo, echo)
    sender, receiver = random.sample((host, peer), 2)
    udp = open_udp(site, draw_times(), sender, receiver, site.draw_port())
    udp.send(draw_messages(random, build_filler, 8, 600)).sample(0.7).send_reply([build_filler(60)])
