"""Replies that reflectors send to a victim whose address was forged."""

import numpy as np

from iotctl.capture.protocols import ACK, RST, SYN, TCP, UDP
from iotctl.simulation import messages
from iotctl.simulation.conversations import Conversations, open_conversations
from iotctl.simulation.messages import COAP_CONTENT
from iotctl.simulation.sampler import Sampler
from iotctl.simulation.site import Site
from iotctl.simulation.traffic import Message


def _open_reflections(site: Site, protocol: int, reflector_port: int) -> Conversations:
    """Return conversations from `reflector_port` of many remote hosts to one local victim."""
    random = site.random
    times = site.draw_attack_times(3, 20_000, random.draw_count(40, 1500))
    reflectors = site.draw_remote_hosts(random.draw_count(3, len(times) + 3))
    if random.draw_boolean(0.5):
        reflectors = site.draw_remote_hosts(len(times))
    ports = site.draw_client_ports(len(times))
    if random.draw_boolean(0.4):
        ports = np.full(len(times), site.draw_port(80, 443, 22) if protocol == TCP else ports[0])
    sources = np.resize(reflectors, len(times))
    return open_conversations(
        site, protocol, times, sources, site.draw_host(), ports, reflector_port
    )


def _build_dns_answer(random: Sampler, size: int) -> Message:
    """Return a DNS response of about `size` bytes."""
    record_type = random.choice((messages.DNS_ANY, messages.DNS_TXT, messages.DNS_A))
    question = messages.Question(messages.draw_domain(random), record_type)
    return messages.build_dns_response(question, size)


def reflect_udp(site: Site) -> None:
    """Reflectors send DNS, NTP, SSDP, SNMP, CoAP, IPsec or other replies that nobody requested."""
    random = site.random
    port, build_reply, min_size, max_size = random.choice(
        (
            *[(53, lambda size: _build_dns_answer(random, size), 300, 4000)] * 2,
            (123, lambda _: messages.NTP_MONITOR_LIST[0], 440, 440),
            (1900, lambda size: messages.build_ssdp("HTTP/1.1 200 OK", size), 250, 450),
            (161, lambda size: messages.build_snmp(size, True), 100, 3000),
            (5683, lambda size: messages.build_coap(COAP_CONTENT, size), 100, 1200),
            (4500, messages.build_esp, 100, 1000),
            (19, lambda size: messages.pad_text("", "\r\n", size), 100, 3000),
            (site.draw_port(), messages.build_filler, 200, 1400),
        )
    )
    replies = _open_reflections(site, UDP, port)
    replies.send(
        messages.draw_messages(random, build_reply, min_size, max_size),
        count=random.draw_counts(1, random.choice((1, 1, 4, 20)), len(replies)),
        interval=random.draw_scale(0.0001, 2),
    )
    replies.sample(random.choice((0, 0, 0.05))).report_unreachable()


def reflect_syn_ack(site: Site) -> None:
    """Servers repeat SYN-ACKs in answer to SYNs that the victim never sent."""
    random = site.random
    replies = _open_reflections(site, TCP, random.choice((80, 443, 22)))
    replies.send(control=SYN | ACK, count=random.draw_count(1, 6), interval=1)
    replies.sample(random.choice((0, 0, 1))).send_reply(control=RST)
