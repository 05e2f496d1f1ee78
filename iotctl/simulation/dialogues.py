"""Application dialogues that both benign and attack scenarios use."""

from collections.abc import Sequence

from iotctl.simulation import messages
from iotctl.simulation.conversations import Conversations, Values
from iotctl.simulation.messages import Question, draw_messages


def resolve_names(
    dns: Conversations,
    questions: Sequence[Question],
    failure_probability: float,
    answer_sizes: tuple[int, int] = (16, 300),
    count: Values = 1,
    interval: float = 0.0,
) -> None:
    """Send `count` of `questions` in each conversation, `interval` seconds apart.

    A response is an error with `failure_probability`; `answer_sizes` bounds the others' records.
    """
    random = dns.site.random
    error = random.choice((messages.DNS_NO_SUCH_NAME,) * 3 + (messages.DNS_SERVER_FAILURE,))
    responses = [
        messages.build_dns_response(
            question,
            random.draw_count(*answer_sizes),
            error if random.draw_boolean(failure_probability) else 0,
        )
        for question in questions
    ]
    dns.exchange_messages(
        list(map(messages.build_dns_query, questions)), responses, count, interval
    )


def start_tls(tcp: Conversations) -> Conversations:
    """Connect and complete a full or a resumed TLS handshake."""
    random = tcp.site.random
    tcp.connect().exchange_messages(
        draw_messages(random, messages.build_client_hello, 100, 700),
        draw_messages(random, messages.build_server_hello, 90, 1460),
    )
    if random.draw_boolean(0.7):
        tcp.send_reply(
            [messages.build_tls_record(1400)], count=random.randint(1, 4), interval=0.0001
        )
    return exchange_tls(tcp)


def exchange_tls(tcp: Conversations, count: Values = 1, interval: float = 0.0) -> Conversations:
    """Exchange `count` pairs of TLS records, `interval` seconds apart."""
    random = tcp.site.random
    requests = draw_messages(random, messages.build_tls_record, 24, 1400)
    responses = draw_messages(random, messages.build_tls_record, 24, 1400)
    return tcp.exchange_messages(requests, responses, count, interval)


def request_page(tcp: Conversations, count: Values = 1, interval: float = 0.0) -> Conversations:
    """Send `count` HTTP requests, `interval` seconds apart, each of which succeeds."""
    random = tcp.site.random
    requests = draw_messages(random, messages.build_http_request, 50, 800)
    responses = draw_messages(random, messages.build_http_response, 1, 1400)
    return tcp.exchange_messages(requests, responses, count, interval)


def start_mqtt(tcp: Conversations, is_accepted: bool = True) -> Conversations:
    """Connect and send an MQTT CONNECT, which the broker accepts or refuses."""
    connects = draw_messages(tcp.site.random, messages.build_mqtt_connect, 15, 120)
    response = messages.MQTT_ACCEPTED if is_accepted else messages.MQTT_REFUSED
    return tcp.connect().exchange_messages(connects, response)


def log_in_mqtt(tcp: Conversations, attempts: int, is_accepted: bool) -> Conversations:
    """Try an MQTT login. The broker allows one attempt in a connection, whatever `attempts` is."""
    return start_mqtt(tcp, is_accepted)


def log_in_ssh(tcp: Conversations, attempts: int, is_accepted: bool) -> Conversations:
    """Exchange SSH keys and try `attempts` passwords. Encryption hides `is_accepted`."""
    random = tcp.site.random
    tcp.connect().exchange_messages(
        [messages.build_ssh_banner(random.randint(18, 45))],
        [messages.build_ssh_banner(random.randint(18, 45))],
    )
    for low, high in ((200, 1460), (48, 900), (16, 100)):
        request, response = (messages.build_ssh_packet(random.randint(low, high)) for _ in range(2))
        tcp.exchange_messages([request], [response])
    password, result = (messages.build_ssh_packet(random.randint(36, 150)) for _ in range(2))
    return tcp.exchange_messages([password], [result], attempts, random.draw_scale(0.05, 4))


def log_in_ftp(tcp: Conversations, attempts: int, is_accepted: bool) -> Conversations:
    """Try `attempts` FTP logins, which the server accepts or refuses."""
    result = messages.FTP_ACCEPTED if is_accepted else messages.FTP_REFUSED
    tcp.connect().send_reply(messages.FTP_GREETING)
    requests, responses = messages.FTP_USER + messages.FTP_PASSWORD, messages.FTP_PROMPT + result
    return tcp.exchange_messages(
        requests, responses, 2 * attempts, tcp.site.random.draw_scale(0.01, 2)
    )


def log_in_telnet(tcp: Conversations, attempts: int, is_accepted: bool) -> Conversations:
    """Try `attempts` Telnet logins, which the server accepts or refuses."""
    result = messages.TELNET_ACCEPTED if is_accepted else messages.TELNET_REFUSED
    tcp.connect().send_reply(messages.TELNET_OPTIONS).send_reply(messages.TELNET_LOGIN)
    interval = tcp.site.random.draw_scale(0.05, 2)
    return tcp.exchange_messages(
        messages.TELNET_LINE, messages.TELNET_PROMPT + result, 2 * attempts, interval
    )


def log_in_http(tcp: Conversations, attempts: int, is_accepted: bool) -> Conversations:
    """Send `attempts` HTTP requests with credentials, which the server accepts or refuses."""
    random = tcp.site.random
    build_response = messages.build_http_response if is_accepted else messages.build_http_refusal
    return tcp.connect().exchange_messages(
        [messages.build_http_request(random.randint(90, 600), random.choice(("GET", "POST")))],
        [build_response(random.draw_count(1, 1200))],
        attempts,
        random.draw_scale(0.01, 1),
    )
