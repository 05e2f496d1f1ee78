"""The application traffic of IoT and industrial devices."""

import numpy as np

from iotctl.capture.protocols import ACK, RST, SYN
from iotctl.simulation import dialogues, messages
from iotctl.simulation.benign.naming import draw_questions
from iotctl.simulation.conversations import open_tcp, open_udp
from iotctl.simulation.messages import (
    COAP_CONTENT,
    COAP_GET,
    COAP_NOT_FOUND,
    COAP_POST,
    build_filler,
    draw_messages,
)
from iotctl.simulation.sampler import Integers, Seconds
from iotctl.simulation.site import Site


def call_cloud(site: Site) -> None:
    """A device opens a short TLS session to one of a few servers at each interval."""
    random = site.random
    times = site.draw_periodic_times(1, 600, 60)
    servers = random.draw_items(site.draw_remote_hosts(random.draw_count(1, 10)), len(times))
    tls = dialogues.start_tls(open_tcp(site, times, site.draw_host(), servers, site.draw_port(443)))
    dialogues.exchange_tls(tls, random.draw_counts(1, 6, len(times)), 0.1)
    tls.wait(random.draw_scale(0.01, 100)).close()


def keep_alive(site: Site) -> None:
    """Devices hold connections open and exchange records or empty probes."""
    random, hosts = site.random, site.draw_hosts(8)
    hosts = hosts.repeat(random.randint(1, 2))
    interval = random.draw_scale(1, 300)
    start = site.draw_start() if random.draw_boolean(0.4) else -interval
    times = start + random.arrays.uniform(0, interval / 2, len(hosts))
    servers = site.draw_peer(int(hosts[0]), 0.2)
    tls = dialogues.start_tls(open_tcp(site, times, hosts, servers, site.draw_port(443, 443, 8883)))
    count = min(int(site.duration / interval) + 2, random.draw_count(5, 100))
    tls.wait(interval)
    if random.draw_boolean(0.7):
        dialogues.exchange_tls(tls, count, interval)
    else:
        tls.send(control=ACK, count=count, interval=interval).wait((1 - count) * interval)
        tls.send_reply(control=ACK, count=count, interval=interval)


def publish_mqtt(site: Site) -> None:
    """Clients connect to a broker, often all at once, and then publish or receive messages."""
    random = site.random
    broker = site.draw_peer(0, 0.7)
    clients = site.draw_hosts(60, broker)
    if random.draw_boolean(0.2):  # a gateway has a connection for each of its sensors
        clients = clients[:1].repeat(random.draw_count(2, 20))
    times = site.draw_start() + random.arrays.uniform(0, random.draw_scale(0.05, 60), len(clients))
    mqtt = dialogues.start_mqtt(open_tcp(site, times, clients, broker, 1883))
    interval = random.draw_scale(0.02 * len(clients), 120)
    count = random.draw_count(2, max(4, 2000 // len(clients)))
    publications = draw_messages(random, messages.build_mqtt_publish, 10, 1000)
    publishers, others = mqtt.split(0.7)
    publishers.exchange_messages(publications, (), count, interval)
    subscribers, idle = others.split(0.5)
    subscribers.transfer_segments(publications, count, 1 / interval, is_reply=True)
    idle.wait(60).exchange_messages(messages.MQTT_PING, messages.MQTT_PONG, min(count, 10), 60)


def report_mqtt(site: Site) -> None:
    """A sensor opens a new MQTT connection for each reading."""
    random = site.random
    sensor, broker = site.draw_pair(0.7)
    mqtt = dialogues.start_mqtt(
        open_tcp(site, site.draw_periodic_times(0.5, 120, 150), sensor, broker, 1883)
    )
    mqtt.exchange_messages(draw_messages(random, messages.build_mqtt_publish, 10, 400), ())
    mqtt.send(messages.MQTT_DISCONNECT).close()


def share_hub(site: Site) -> None:
    """Several devices use one hub by MQTT, HTTP, CoAP and DNS, each up to a few times a second."""
    start = site.draw_start()
    use_hub(site, site.draw_host(), start, start + site.random.draw_scale(30, 600))


def use_hub(site: Site, hub: int, start: float, end: float) -> None:
    """Add the requests of devices to `hub` from `start` to `end`. A few logins are refused."""
    random, devices = site.random, site.draw_hosts(8, hub)
    total_rate = random.draw_scale(0.1, 3) * len(devices)
    duration = min(end - start, random.draw_count(60, 900) / total_rate)

    def draw_requests() -> tuple[Seconds, Integers, int]:
        rate = total_rate * random.draw_scale(0.05, 0.7)
        times = site.draw_times(start, rate, int(rate * duration) + 1)
        return times, random.draw_items(devices, len(times)), hub

    refusal_probability = random.uniform(0, 0.15)
    refused, accepted = open_tcp(site, *draw_requests(), 1883).split(refusal_probability)
    dialogues.start_mqtt(refused, is_accepted=False).close()
    publications = draw_messages(random, messages.build_mqtt_publish, 10, 400)
    dialogues.start_mqtt(accepted).send(publications)
    accepted.sample(random.random()).send_reply(messages.MQTT_ACKNOWLEDGED)
    accepted.wait(accepted.latency).send(messages.MQTT_DISCONNECT).close()
    refused, accepted = open_tcp(site, *draw_requests(), 80).split(refusal_probability)
    dialogues.log_in_http(refused, 1, False).close()
    dialogues.request_page(accepted.connect()).close()
    coap = open_udp(site, *draw_requests(), 5683).sample(random.random())
    coap.exchange_messages(
        [messages.build_coap(COAP_POST, 40)], [messages.build_coap(COAP_CONTENT, 12)]
    )
    dns = open_udp(site, *draw_requests(), 53).sample(random.random())
    dialogues.resolve_names(dns, draw_questions(random, 4), 0.1)
    open_tcp(site, *draw_requests(), site.draw_port()).sample(
        random.uniform(0, 0.1)
    ).refuse_connection()


def retry_stale_password(site: Site) -> None:
    """A device whose password has changed tries to log in again every few minutes."""
    log_in, port = site.random.choice(
        ((dialogues.log_in_mqtt, 1883), (dialogues.log_in_http, 80), (dialogues.log_in_ftp, 21))
    )
    times = site.draw_periodic_times(60, 900)
    log_in(open_tcp(site, times, *site.draw_pair(0.7), port), 1, False).close()


def request_coap(site: Site) -> None:
    """A client reads or writes CoAP resources, from new sockets or from one."""
    random = site.random
    client, server = site.draw_pair(0.7)
    port = site.draw_client_ports(1) if random.draw_boolean(0.5) else None
    method = random.choice((COAP_GET, COAP_POST))
    result = COAP_NOT_FOUND if random.draw_boolean(0.1) else COAP_CONTENT
    open_udp(
        site, site.draw_periodic_times(0.3, 120, 150), client, server, 5683, port
    ).exchange_messages(
        draw_messages(random, lambda size: messages.build_coap(method, size), 8, 200),
        draw_messages(random, lambda size: messages.build_coap(result, size), 8, 1000),
    )


def poll_modbus(site: Site) -> None:
    """A master polls Modbus devices, over lasting connections or a new one for each request."""
    random, master = site.random, site.draw_host()
    devices = site.draw_hosts(12, master)
    request, response = messages.build_modbus_exchange(
        random.choice((3, 3, 4, 6)), random.draw_count(1, 100), random.draw_boolean(0.1)
    )
    if random.draw_boolean(0.5):
        tcp = open_tcp(site, site.draw_start(), master, devices, 502).connect()
        count = random.draw_count(20, 3000 // len(devices))
        tcp.exchange_messages([request], [response], count, random.draw_scale(0.01, 10))
    else:
        times = site.draw_periodic_times(0.08, 10, 400)
        tcp = open_tcp(site, times, master, np.resize(devices, len(times)), 502).connect()
        tcp.exchange_messages([request], [response], random.draw_count(1, 4), 0.02).close()


def exchange_cyclic_data(site: Site) -> None:
    """A controller exchanges small messages of a vendor's protocol up to 500 times a second."""
    random, start = site.random, site.draw_start()
    controller, device = site.draw_pair(0.9)
    requests, responses = (draw_messages(random, build_filler, 4, 600) for _ in range(2))
    count, interval = random.draw_count(20, 4000), random.draw_scale(0.002, 5)
    if random.draw_boolean(0.6):
        link = open_tcp(site, start, controller, device, site.draw_port()).connect()
    else:
        link = open_udp(site, start, controller, device, site.draw_port())
    link.exchange_messages(requests, responses, count, interval)


def poll_with_new_connections(site: Site) -> None:
    """An application polls a device up to several times a second, each time in a new connection."""
    random = site.random
    client, server = site.draw_pair(0.8)
    times = site.draw_periodic_times(0.15, 20, 400)
    style = random.random()
    if style < 0.55:
        tcp = open_tcp(site, times, client, server, site.draw_port(80, 80, 8080)).connect()
        if random.draw_boolean(0.15):  # digest authentication starts with a challenge
            tcp.exchange_messages(
                [messages.build_http_request(150)], [messages.build_http_refusal(100)]
            )
        dialogues.request_page(tcp)
        if random.draw_boolean(0.4):
            tcp.transfer_segments(
                [build_filler(1460)], random.draw_count(1, 8), 1000, is_reply=True
            )
        tcp.close()
    elif style < 0.7:
        dialogues.start_tls(open_tcp(site, times, client, server, site.draw_port(443))).close()
    else:
        requests, responses = (draw_messages(random, build_filler, 4, 1200) for _ in range(2))
        if style < 0.87:
            tcp = open_tcp(site, times, client, server, site.draw_port()).connect()
            tcp.exchange_messages(requests, responses).close()
        else:
            open_udp(site, times, client, server, site.draw_port()).exchange_messages(
                requests, responses
            )


def send_telemetry(site: Site) -> None:
    """Devices send datagrams that need no answer, such as logs, from new sockets or from one."""
    random = site.random
    collector = site.draw_peer(0)
    times = site.draw_periodic_times(0.2, 60, 200)
    devices = random.draw_items(site.draw_hosts(10, collector), len(times))
    port = site.draw_client_ports(1) if random.draw_boolean(0.5) else None
    udp = open_udp(site, times, devices, collector, site.draw_port(), port)
    udp.send(draw_messages(random, build_filler, 1, 900))
    if random.draw_boolean(0.15):
        udp.report_unreachable()


def retry_dead_service(site: Site) -> None:
    """A device keeps connecting to a service that is silent, refuses or closes at once."""
    random, host = site.random, site.draw_host()
    servers = np.array([site.draw_peer(host)])
    if random.draw_boolean(0.3):
        servers = site.draw_remote_hosts(random.draw_count(2, 16))
    ports = [site.draw_port(80, 443, 443, 502, 1883, 8883) for _ in range(random.draw_count(1, 3))]
    times = site.draw_periodic_times(0.3, 60, 250)
    tcp = open_tcp(
        site, times, host, np.resize(servers, len(times)), random.draw_items(ports, len(times))
    )
    style = random.random()
    if style < 0.45:
        tcp.send(control=SYN, count=random.randint(1, 7), interval=random.draw_scale(0.5, 6))
    elif style < 0.85:
        for _ in range(random.choice((1, 1, 3))):
            tcp.refuse_connection().wait(0.5)
    else:
        tcp.connect().send_reply(control=RST | ACK)


def stream_video(site: Site) -> None:
    """A camera streams over UDP or TCP, at up to 1,000 packets a second."""
    random, start = site.random, site.draw_start()
    camera, viewer = site.draw_pair()
    rate, count = random.draw_scale(10, 1000), random.draw_count(200, 12_000)
    # A fast stream consists of full packets; audio has small packets and a low rate.
    min_size = 60 if rate < 150 else 700
    if random.draw_boolean(0.5):
        tls = dialogues.start_tls(open_tcp(site, start, camera, viewer, site.draw_port(443)))
        records = draw_messages(random, messages.build_tls_record, min_size, 1460)
        tls.transfer_segments(records, count, rate, is_reply=random.draw_boolean(0.5)).close()
        return
    udp = open_udp(site, start, camera, viewer, site.draw_port())
    udp.send(draw_messages(random, build_filler, min_size, 1450), None, count, 1 / rate)
    if random.draw_boolean(0.6):
        ratio = random.draw_count(1, 200)
        udp.wait(-count / rate).send_reply([build_filler(40)], None, count // ratio, ratio / rate)


def download_firmware(site: Site) -> None:
    """A device downloads or uploads a large file, at times with segmentation offload."""
    random = site.random
    device, server = site.draw_pair(0.3)
    size = random.choice((536, 1400, 1460, 1460, 11_680))
    count, rate = random.draw_count(20, 8000), random.draw_scale(50, 30_000)
    if random.draw_boolean(0.5):
        tcp = dialogues.request_page(
            open_tcp(site, site.draw_start(), device, server, 80).connect()
        )
        tcp.transfer_segments([build_filler(size)], count, rate, is_reply=True).close()
    else:
        tcp = dialogues.start_tls(open_tcp(site, site.draw_start(), device, server, 443))
        segments = [messages.build_tls_record(size)]
        tcp.transfer_segments(segments, count, rate, is_reply=random.draw_boolean(0.6)).close()


def share_files(site: Site) -> None:
    """A peer-to-peer client contacts many peers, each on its own port; many do not answer."""
    random = site.random
    times = site.draw_burst_times(0.1, 20, random.draw_count(10, 200))
    peers, ports = site.draw_remote_hosts(len(times)), site.draw_client_ports(len(times))
    answered, unanswered = open_udp(site, times, site.draw_host(), peers, ports).split(
        random.uniform(0.4, 0.9)
    )
    requests, responses = (draw_messages(random, build_filler, 20, 600) for _ in range(2))
    answered.exchange_messages(requests, responses, random.draw_counts(1, 5, len(answered)), 1)
    unanswered.send(requests)


def traverse_nat(site: Site) -> None:
    """A camera or a phone contacts relays and peers over UDP; many of them do not answer."""
    random, host = site.random, site.draw_host()
    peers = site.draw_remote_hosts(random.draw_count(2, 25))
    ports = [site.draw_port() for _ in range(random.draw_count(1, 6))]
    times = site.draw_burst_times(0.3, 200, random.draw_count(len(peers), 2 * len(peers)))
    own_port = site.draw_client_ports(1) if random.draw_boolean(0.6) else None
    udp = open_udp(
        site, times, host, np.resize(peers, len(times)), np.resize(ports, len(times)), own_port
    )
    requests, responses = (draw_messages(random, build_filler, 4, 300) for _ in range(2))
    count, interval = random.draw_count(1, 20), random.draw_scale(0.05, 30)
    answered, unanswered = udp.split(random.uniform(0.3, 1))
    answered.exchange_messages(requests, responses, count, interval)
    unanswered.send(requests, None, count, interval)
