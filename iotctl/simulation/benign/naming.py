"""Name resolution and service discovery."""

import numpy as np

from iotctl.simulation import messages
from iotctl.simulation.conversations import open_udp
from iotctl.simulation.dialogues import resolve_names
from iotctl.simulation.messages import Question, build_filler, draw_messages
from iotctl.simulation.sampler import Sampler
from iotctl.simulation.site import BROADCAST, UNASSIGNED_PORTS, Site, parse_address

MAX_DISTINCT_NAMES = 100
MDNS_GROUP, SSDP_GROUP = parse_address("224.0.0.251"), parse_address("239.255.255.250")
COMMON_TYPES = (messages.DNS_A,) * 12 + (messages.DNS_AAAA,) * 5 + (messages.DNS_HTTPS,) * 2
RARE_TYPES = (messages.DNS_PTR, messages.DNS_SRV, messages.DNS_TXT, messages.DNS_MX)


def draw_questions(random: Sampler, count: int) -> list[Question]:
    """Return at most `count` ordinary questions. A few hosts also ask for rare record types."""
    types = random.choice(((messages.DNS_A,), COMMON_TYPES, COMMON_TYPES + RARE_TYPES))
    return [
        Question(messages.draw_host_name(random), random.choice(types))
        for _ in range(min(count, MAX_DISTINCT_NAMES))
    ]


def look_up_names(site: Site) -> None:
    """A device looks up a few names again and again, from new sockets or from one."""
    random = site.random
    host, resolver = site.draw_pair(0.6)
    times = site.draw_periodic_times(1, 300, 80)
    port = site.draw_client_ports(1) if random.draw_boolean(0.25) else None
    resolve_names(
        open_udp(site, times, host, resolver, 53, port),
        draw_questions(random, random.draw_count(1, 12)),
        random.choice((0, 0, 0, 0.2, 1)),
        count=random.choice((1, 1, 2)),
        interval=0.0002,
    )


def crawl_names(site: Site) -> None:
    """A crawler, a forwarder or a recursive resolver looks up hundreds of names."""
    random = site.random
    host, resolver = site.draw_pair()
    times = site.draw_burst_times(0.5, 60, random.draw_count(30, 1200))
    servers = np.array([resolver])
    if random.draw_boolean(0.3):
        servers = site.draw_remote_hosts(random.draw_count(2, 100))
    port = site.draw_client_ports(1) if random.draw_boolean(0.25) else None
    dns = open_udp(site, times, host, random.draw_items(servers, len(times)), 53, port)
    questions = draw_questions(random, len(times))
    answered, unanswered = dns.split(random.choice((1, 0.98, 0.85)))
    answer_sizes = (16, random.choice((100, 300, 1200)))
    resolve_names(answered, questions, random.uniform(0, 0.4), answer_sizes, random.randint(1, 2))
    queries = list(map(messages.build_dns_query, questions))
    unanswered.send(queries, count=random.randint(1, 4), interval=1)


def retry_resolvers(site: Site) -> None:
    """A device that is offline repeats its queries to resolvers that do not answer."""
    random, host = site.random, site.draw_host()
    resolvers = np.append(site.draw_remote_hosts(random.randint(0, 4)), site.gateway)
    times = site.draw_periodic_times(0.15, 30, 200)
    dns = open_udp(site, times, host, random.draw_items(resolvers, len(times)), 53)
    queries = list(map(messages.build_dns_query, draw_questions(random, random.randint(1, 6))))
    dns.send(queries, count=random.randint(1, 4), interval=random.draw_scale(0.001, 5))
    if random.draw_boolean(0.4):
        dns.report_unreachable()


def announce_services(site: Site) -> None:
    """Hosts send mDNS queries and announcements, whose names are long and of rare types."""
    random, hosts = site.random, site.draw_hosts(15)
    names = [
        f"{random.draw_text(messages.HEXADECIMAL, random.draw_count(1, 40))}._{word}._tcp.local"
        for word in random.choices(messages.WORDS, k=4)
    ]
    questions = [
        Question(name, random.choice((*RARE_TYPES[:3], messages.DNS_ANY))) for name in names
    ]
    payloads = [messages.build_dns_query(question) for question in questions]
    payloads += [messages.build_dns_response(q, random.draw_count(20, 900)) for q in questions]
    random.shuffle(payloads)
    times = site.draw_start() + random.draw_scales(0.01, 100, len(hosts))
    open_udp(site, times, hosts, MDNS_GROUP, 5353, 5353).send(
        payloads, count=random.draw_counts(1, 100, len(hosts)), interval=random.draw_scale(0.1, 60)
    )
    open_udp(site, times + 0.1, hosts, site.draw_host(), 5353, 5353).sample(0.2).send(payloads)


def search_ssdp(site: Site) -> None:
    """A host searches by SSDP. Devices answer by unicast, which resembles reflection."""
    random, host = site.random, site.draw_host()
    devices = site.draw_hosts(15, host)
    times = site.draw_periodic_times(1, 300, 120 // len(devices))
    ports = np.resize(site.draw_client_ports(random.choice((1, len(times)))), len(times))
    search = [messages.build_ssdp("M-SEARCH * HTTP/1.1", random.randint(90, 180))]
    open_udp(site, times, host, SSDP_GROUP, 1900, ports).send(
        search, None, random.randint(1, 4), 0.1
    )
    times = times.repeat(len(devices)) + random.draw_scales(0.002, 2, len(times) * len(devices))
    answers = open_udp(
        site,
        times,
        np.resize(devices, len(times)),
        host,
        ports.repeat(len(devices)),
        1900 if random.draw_boolean(0.7) else None,
    )
    answer = [messages.build_ssdp("HTTP/1.1 200 OK", random.randint(200, 500))]
    answers.send(answer, count=random.draw_count(1, 12), interval=0.02)
    notification = [messages.build_ssdp("NOTIFY * HTTP/1.1", random.randint(250, 500))]
    open_udp(site, site.draw_periodic_times(0.5, 300, 60), devices[:1], SSDP_GROUP, 1900).send(
        notification, count=random.draw_count(1, 20), interval=0.02
    )


def broadcast_discovery(site: Site) -> None:
    """An application broadcasts to one port or to hundreds, and devices may answer by unicast."""
    random, host = site.random, site.draw_host()
    group = random.choice((BROADCAST, site.gateway | 0xFF, SSDP_GROUP))
    ports = random.draw_subset(UNASSIGNED_PORTS, random.choice((1, 2, random.draw_count(2, 500))))
    times = site.draw_periodic_times(0.02, 30, random.choice((30, 200, 600)))
    own_ports = np.resize(site.draw_client_ports(random.choice((1, len(times)))), len(times))
    ports = np.resize(ports, len(times))
    open_udp(site, times, host, group, ports, own_ports).send(
        draw_messages(random, build_filler, 4, 600), count=random.draw_count(1, 4), interval=0.05
    )
    if random.draw_boolean(0.5):
        # A device answers from its own port, to the broadcast's source port.
        devices = random.draw_items(site.draw_hosts(3, host), len(times))
        receiver = group if random.draw_boolean(0.4) else host
        answers = open_udp(site, times + 0.01, devices, receiver, own_ports, int(ports[0]))
        answers.send(draw_messages(random, build_filler, 20, 1000))
