"""Floods of packets, connections or requests."""

import numpy as np

from iotctl.capture.protocols import ACK, FIN, ICMP, PSH, RST, SYN, TCP, UDP
from iotctl.simulation import dialogues, messages
from iotctl.simulation.conversations import Conversations, open_conversations, open_tcp, open_udp
from iotctl.simulation.messages import COAP_CONTENT, COAP_GET, build_filler, draw_messages
from iotctl.simulation.sampler import Integers
from iotctl.simulation.site import MAX_ATTACK_SECONDS, UNASSIGNED_PORTS, Site
from iotctl.simulation.traffic import PORT_UNREACHABLE

MIN_RATE, MAX_RATE = 30, 100_000
MIN_SOCKET_RATE = 1500  # below this, one socket's packets resemble a video stream


def _draw_sources(site: Site, attacker: int, count: int, can_forge: bool = True) -> Integers:
    """Return the source of each of `count` events: `attacker`, a botnet, or forged addresses."""
    style = site.random.random()
    if style < 0.5:
        return np.full(count, attacker)
    if style < 0.7 or not can_forge:
        return site.random.draw_items(site.draw_remote_hosts(site.random.draw_count(2, 100)), count)
    return site.draw_remote_hosts(count)


def _open_flood(site: Site, protocol: int, port: int) -> Conversations:
    """Return one conversation for each packet of a flood to `port`, from changing sockets."""
    attacker, victim = site.draw_attacker_and_victim()
    times = site.draw_attack_times(MIN_RATE, MAX_RATE, site.random.draw_count(200, 2500))
    sources = _draw_sources(site, attacker, len(times))
    return open_conversations(site, protocol, times, sources, victim, port)


def _open_sockets(
    site: Site, protocol: int, port: int, min_rate: float = MIN_SOCKET_RATE
) -> tuple[Conversations, int, float]:
    """Return a few conversations to `port`, and the count and interval of each one's packets.

    Together they send at least `min_rate` packets a second.
    """
    random = site.random
    attacker, victim = site.draw_attacker_and_victim()
    socket_count = 1 if random.draw_boolean(0.7) else random.draw_count(2, 30)
    rate = site.draw_attack_rate(min_rate, MAX_RATE)
    packet_count = min(
        int(random.draw_scale(1, 6) * max(800, 1.5 * min_rate)), int(rate * MAX_ATTACK_SECONDS)
    )
    times = site.attack_start + np.arange(socket_count) / rate
    sources = _draw_sources(site, attacker, socket_count)
    sockets = open_conversations(site, protocol, times, sources, victim, port, None if port else 0)
    return sockets, max(1, packet_count // socket_count), socket_count / rate


def flood_syn(site: Site) -> None:
    """Send SYNs, mostly to one port. The victim answers, refuses or is silent."""
    random = site.random
    syns = _open_flood(site, TCP, site.draw_port(22, 23, 80, 80, 443, 502, 554, 1883, 8080))
    if len(np.unique(syns.get_field("client"))) > 1 and random.draw_boolean(0.25):
        syns.set_fields(server_port=random.draw_integers(1, 65_535, len(syns)))
    syns.send(control=SYN, count=random.choice((1, 1, 1, 2)), interval=random.draw_scale(1e-5, 1))
    answered = syns.sample(random.choice((0, random.random(), 1)))
    style = random.random()
    if style < 0.3:
        answered.send_reply(control=RST | ACK)
    elif style < 0.7:
        answered.send_reply(control=SYN | ACK, count=random.choice((1, 1, 3)), interval=1)
    else:
        answered.send_reply(control=SYN | ACK).send(control=RST)


def flood_tcp_flags(site: Site) -> None:
    """Send ACK, RST or FIN segments that belong to no connection, at times with a payload."""
    random = site.random
    has_payload = random.draw_boolean(0.4)
    flags = random.choice(
        (ACK, PSH | ACK) if has_payload else (ACK, RST, FIN, RST | FIN, FIN | ACK)
    )
    segments = _open_flood(
        site, TCP, site.draw_port(80) if has_payload else site.draw_port(80, 443)
    )
    segments.send(draw_messages(random, build_filler, 1, 1400) if has_payload else (), flags)
    if not flags & RST:
        segments.sample(random.choice((0, 0.5, 1))).send_reply(control=RST)


def flood_udp(site: Site) -> None:
    """Send datagrams from changing sockets to one port or to random ones."""
    random = site.random
    datagrams = _open_flood(site, UDP, site.draw_port(80))
    payloads = draw_messages(random, build_filler, 1, 1470) if random.draw_boolean(0.8) else []
    if payloads and random.draw_boolean(0.3):
        datagrams.set_fields(server_port=random.draw_items(UNASSIGNED_PORTS, len(datagrams)))
        payloads = [build_filler(random.randint(400, 1470))]
    datagrams.send(payloads, count=random.choice((1, 1, 1, 2, 5)), interval=0.001)
    datagrams.sample(random.choice((0, 0.02))).report_unreachable()


def flood_dns(site: Site) -> None:
    """Send DNS queries for random names, faster than the resolver answers them."""
    random = site.random
    attacker, victim = site.draw_attacker_and_victim()
    times = site.draw_attack_times(300, MAX_RATE, random.draw_count(800, 3000))
    domain = messages.draw_domain(random)
    names = (f"{random.draw_text(messages.BASE32, 12)}.{domain}" for _ in range(30))
    questions = [messages.Question(name, messages.DNS_A) for name in names]
    queries = open_udp(site, times, _draw_sources(site, attacker, len(times)), victim, 53)
    answered, unanswered = queries.split(random.uniform(0, 0.5))
    dialogues.resolve_names(answered, questions, 1)
    unanswered.send(list(map(messages.build_dns_query, questions)))


def flood_socket(site: Site) -> None:
    """Send thousands of UDP or TCP packets a second through one socket or a few."""
    random = site.random
    protocol = random.choice((UDP, UDP, TCP))
    sockets, count, interval = _open_sockets(site, protocol, site.draw_port(80))
    if protocol == UDP:
        sockets.send([build_filler(random.draw_count(1, 1471) - 1)], None, count, interval)
        return
    flags = random.choice((SYN, SYN, ACK, RST, FIN))
    sockets.send((), flags, count, interval)
    if flags != RST and random.draw_boolean(0.4):
        answer = SYN | ACK if flags == SYN else RST
        sockets.wait((1 - count) * interval).send_reply((), answer, count // 2, 2 * interval)


def flood_icmp(site: Site) -> None:
    """Send echo requests or ICMP errors, from a few sources or from forged ones."""
    random = site.random
    if random.draw_boolean(0.8):
        pings, count, interval = _open_sockets(site, ICMP, 0, min_rate=100)
    else:
        _, victim = site.draw_attacker_and_victim()
        times = site.draw_attack_times(MIN_RATE, MAX_RATE, random.draw_count(300, 3000))
        pings = open_conversations(
            site, ICMP, times, site.draw_remote_hosts(len(times)), victim, 0, 0
        )
        count, interval = 1, 0
    payloads = [build_filler(random.choice((0, 56, random.draw_count(8, 1472))))]
    style = random.random()
    if style < 0.25:
        pings.send(messages.QUOTED_DATAGRAM, PORT_UNREACHABLE, count, interval)
    elif style < 0.6:
        pings.send(payloads, None, count, interval)
    else:
        pings.exchange_messages(payloads, payloads, count, interval)


def flood_gre(site: Site) -> None:
    """Send GRE packets whose inner ports and addresses are forged, as Mirai does."""
    random = site.random
    site.is_ipv6 = False
    bot, victim = site.draw_attacker_and_victim()
    times = site.draw_attack_times(MIN_RATE, MAX_RATE, random.draw_count(300, 2000))
    sources = site.draw_remote_hosts(random.choice((1, len(times))))
    destinations = victim if random.draw_boolean(0.3) else site.draw_remote_hosts(len(times))
    inner = open_udp(site, times, sources, destinations, site.draw_client_ports(len(times)))
    inner.set_fields(tunnel_source=bot, tunnel_destination=victim)
    inner.send([build_filler(random.choice((512, random.draw_count(8, 1400))))])


def _open_connections(site: Site, port: int) -> Conversations:
    """Return the TCP conversations of a flood of real connections to `port`."""
    attacker, victim = site.draw_attacker_and_victim()
    times = site.draw_attack_times(MIN_RATE, 3000, site.random.draw_count(300, 1500))
    return open_tcp(site, times, _draw_sources(site, attacker, len(times), False), victim, port)


def flood_http(site: Site) -> None:
    """Send HTTP or HTTPS requests over many short connections."""
    random = site.random
    is_encrypted = random.draw_boolean(0.2)
    port = site.draw_port(443) if is_encrypted else site.draw_port(80, 8080)
    served, dropped = _open_connections(site, port).split(random.uniform(0.5, 1))
    dropped.send(control=SYN, count=random.randint(1, 3), interval=1)
    if is_encrypted:
        dialogues.start_tls(served).close()
    else:
        dialogues.request_page(served.connect(), random.draw_count(1, 4), 0.01).close()


def flood_requests(site: Site) -> None:
    """Send HTTP, Modbus or CoAP requests through a few sockets, as fast as the server answers."""
    random = site.random
    modbus = messages.build_modbus_exchange(random.choice((3, 6)), random.draw_count(1, 100), False)
    coap = messages.build_coap(COAP_GET, 30), messages.build_coap(COAP_CONTENT, 60)
    protocol, port, min_rate, (request, response) = random.choice(
        (
            (TCP, 80, 200, (messages.build_http_request(200), messages.build_http_response(500))),
            (TCP, 502, 700, modbus),
            (UDP, 5683, 200, coap),
        )
    )
    sockets, count, interval = _open_sockets(site, protocol, port, min_rate)
    if protocol == TCP:
        sockets.connect()
    sockets.exchange_messages([request], [response], count, interval)


def flood_mqtt(site: Site) -> None:
    """Flood a broker with connections, or with publications over a few connections."""
    random = site.random
    if random.draw_boolean(0.2):
        mqtt = dialogues.start_mqtt(_open_connections(site, 1883))
        mqtt.send(draw_messages(random, messages.build_mqtt_publish, 10, 1400)).close()
        return
    mqtt, count, interval = _open_sockets(site, TCP, 1883, min_rate=150)
    publication = messages.build_mqtt_publish(random.draw_count(15, 16_000))
    batch_size = random.draw_count(1, 32_000 // publication.size) if random.draw_boolean(0.5) else 1
    segments = [messages.repeat_message(publication, batch_size)]
    count = max(20, count // max(batch_size, publication.size // 100))
    dialogues.start_mqtt(mqtt).transfer_segments(
        segments, count, 1 / (interval * batch_size), False
    )
