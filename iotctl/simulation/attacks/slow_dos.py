"""Attacks that exhaust a server's connections by holding them open."""

from iotctl.capture.protocols import SYN
from iotctl.simulation import dialogues, messages
from iotctl.simulation.conversations import Conversations, open_tcp
from iotctl.simulation.site import Site


def _open_connections(site: Site, port: int) -> Conversations:
    """Return the conversations to `port` that the server accepts; it ignores the last few."""
    random = site.random
    times = site.draw_attack_times(1, 10_000, random.draw_count(40, 1100))
    tcp = open_tcp(site, times, *site.draw_attacker_and_victim(), port)
    is_accepted = times <= times[int((len(times) - 1) * random.choice((1, 1, 0.7)))]
    tcp.select(~is_accepted).send(control=SYN, count=random.randint(1, 5), interval=2)
    return tcp.select(is_accepted)


def _draw_refreshes(site: Site) -> tuple[int, float]:
    """Return how many messages keep each connection open, and their interval."""
    interval = site.random.draw_scale(3, 100)
    return min(site.random.draw_count(1, 12) - 1, int(300 / interval)), interval


def hold_http(site: Site) -> None:
    """Send an HTTP header or body a few bytes at a time, as Slowloris and slow POST do."""
    random = site.random
    tcp = _open_connections(site, site.draw_port(80, 80, 8080)).connect()
    size = random.draw_count(20, 400)
    if random.draw_boolean(0.7):
        start = messages.pad_text("GET / HTTP/1.1\r\nX: ", "\r\n", size)
    else:
        start = messages.pad_text(
            "POST / HTTP/1.1\r\nContent-Length: 9999\r\nX: ", "\r\n\r\n", size
        )
    tcp.exchange_messages([start], ())
    line = [messages.pad_text("X: ", "\r\n", random.draw_count(6, 150))]
    tcp.exchange_messages(line, (), random.choice((0, 0, 1, 2)), 0.001)
    count, interval = _draw_refreshes(site)
    tcp.wait(interval if count else 0).exchange_messages(line, (), count, interval).wait(interval)
    if random.draw_boolean(0.3):  # the server's timeout, or the end of the attack
        tcp.close()


def read_slowly(site: Site) -> None:
    """Request a page over many connections, and accept the response a few bytes at a time."""
    random = site.random
    tcp = _open_connections(site, site.draw_port(80, 80, 8080)).connect()
    dialogues.request_page(tcp)
    count, interval = _draw_refreshes(site)
    tcp.transfer_segments(
        [messages.build_filler(random.draw_count(1, 500))], count + 1, 1 / interval, True
    )


def hold_mqtt(site: Site) -> None:
    """Connect many idle MQTT clients with a long keep-alive, as SlowITe does."""
    mqtt = dialogues.start_mqtt(_open_connections(site, 1883))
    mqtt.sample(site.random.choice((0, 1))).exchange_messages([messages.build_mqtt_publish(20)], ())
    count, interval = _draw_refreshes(site)
    mqtt.wait(interval).exchange_messages(
        messages.MQTT_PING, messages.MQTT_PONG, count // 2, interval
    )
    if site.random.draw_boolean(0.3):
        mqtt.close()


def hold_idle(site: Site) -> None:
    """Complete many handshakes and then send nothing."""
    tcp = _open_connections(site, site.draw_port(22, 80, 443, 502, 1883)).connect()
    if site.random.draw_boolean(0.3):
        tcp.wait(site.random.draw_scale(10, 200)).close()
