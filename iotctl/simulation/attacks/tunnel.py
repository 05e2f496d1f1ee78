"""Data that is carried in DNS names or in ICMP payloads."""

import textwrap

from iotctl.capture.protocols import ICMP
from iotctl.simulation import dialogues, messages
from iotctl.simulation.conversations import open_portless, open_udp
from iotctl.simulation.messages import Question, build_filler
from iotctl.simulation.sampler import Sampler
from iotctl.simulation.site import Site
from iotctl.simulation.traffic import ECHO_REPLY

DISTINCT_NAMES = 40
MAX_LABEL_LENGTH, MAX_DATA_LENGTH = 63, 200
TUNNEL_TYPES = (
    *(messages.DNS_TXT, messages.DNS_TXT, messages.DNS_NULL, messages.DNS_CNAME),
    *(messages.DNS_MX, messages.DNS_SRV, messages.DNS_KEY, messages.DNS_A, messages.DNS_AAAA),
)


def _draw_questions(random: Sampler) -> list[Question]:
    """Return a tunnel's questions: long names that carry data, and short ones that poll for it."""
    domain, record_type = messages.draw_domain(random), random.choice(TUNNEL_TYPES)
    alphabet = random.choice((messages.HEXADECIMAL, messages.BASE32, messages.BASE64))
    data_length, poll_length = random.randint(50, MAX_DATA_LENGTH), random.randint(6, 36)
    # Address records carry too little for a download, so such a tunnel only uploads.
    is_upload = record_type in (messages.DNS_A, messages.DNS_AAAA) or random.draw_boolean(0.3)
    data_probability = 1 if is_upload else random.choice((0, random.draw_scale(0.02, 0.8)))
    questions = []
    for _ in range(DISTINCT_NAMES):
        length = data_length if random.draw_boolean(data_probability) else poll_length
        labels = textwrap.wrap(random.draw_text(alphabet, length), MAX_LABEL_LENGTH)
        questions.append(Question(".".join([*labels, domain]), record_type))
    return questions


def tunnel_dns(site: Site) -> None:
    """Exchange data through a resolver, over one socket or a new one for each query."""
    random = site.random
    host, resolver = site.draw_pair()
    is_one_socket = random.draw_boolean(0.55)
    times = site.draw_attack_times(0.3, 100, random.draw_count(40, 1500 if is_one_socket else 600))
    port = site.draw_client_ports(1) if is_one_socket else None
    max_answer_size = random.draw_count(30, 1100)
    questions = _draw_questions(random)
    if is_one_socket and random.draw_boolean(0.25):  # the capture starts before a response
        open_udp(site, times[0], host, resolver, 53, port).send_reply(
            [messages.build_dns_response(questions[0], max_answer_size)]
        )
    dialogues.resolve_names(
        open_udp(site, times + 0.001, host, resolver, 53, port),
        questions,
        random.choice((0, 0, 0.05, 0.3)),
        (random.choice((16, max_answer_size // 2)), max_answer_size),
    )


def tunnel_icmp(site: Site) -> None:
    """Exchange data in echo messages, whose sizes vary and differ by direction."""
    random = site.random
    times = site.draw_attack_times(0.5, 100, random.draw_count(30, 2000))
    echoes = open_portless(site, ICMP, times, *site.draw_pair(0.4))
    requests, replies = (
        [build_filler(random.draw_count(24, max_size)) for _ in range(DISTINCT_NAMES)]
        for max_size in (random.draw_count(100, 1472), random.draw_count(100, 1472))
    )
    echoes.send(requests).send_reply(replies, ECHO_REPLY, random.randint(1, 2), 0.001)
