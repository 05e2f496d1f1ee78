"""Password guessing."""

from collections.abc import Callable

from iotctl.capture.protocols import ACK, RST
from iotctl.simulation import dialogues, messages
from iotctl.simulation.conversations import Conversations, open_tcp
from iotctl.simulation.site import Site

type LogIn = Callable[[Conversations, int, bool], Conversations]


def _open_attempts(site: Site, typical_port: int) -> Conversations:
    """Return the connections of one attacker to a login service, at times on another port."""
    random = site.random
    times = site.draw_attack_times(0.05, 30, random.draw_count(6, 400))
    port = site.draw_port(typical_port)
    return open_tcp(site, times, *site.draw_attacker_and_victim(), port)


def _guess_passwords(tcp: Conversations, log_in: LogIn) -> None:
    """Fail one or several logins with `log_in` in each connection of `tcp`."""
    random = tcp.site.random
    attempts = random.choice((1, 1, 3, random.randint(2, 8)))
    log_in(tcp, attempts, False).wait(random.draw_scale(0.001, 3)).close()


def guess_ssh(site: Site) -> None:
    """Guess SSH passwords. A server that limits its pending logins drops some connections."""
    random = site.random
    dropped, served = _open_attempts(site, 22).split(random.choice((0, 0, 0.3, random.random())))
    _guess_passwords(served, dialogues.log_in_ssh)
    dropped.connect().send([messages.build_ssh_banner(random.randint(18, 45))])
    if random.draw_boolean(0.5):
        dropped.send_reply(control=ACK).send_reply(control=RST | ACK)
    else:
        dropped.close()


def guess_telnet(site: Site) -> None:
    """Guess Telnet passwords."""
    _guess_passwords(_open_attempts(site, 23), dialogues.log_in_telnet)


def guess_ftp(site: Site) -> None:
    """Guess FTP passwords."""
    _guess_passwords(_open_attempts(site, 21), dialogues.log_in_ftp)


def guess_http(site: Site) -> None:
    """Guess the password of HTTP authentication."""
    _guess_passwords(_open_attempts(site, 80), dialogues.log_in_http)


def guess_mqtt(site: Site) -> None:
    """Guess the password of an MQTT broker."""
    _guess_passwords(_open_attempts(site, 1883), dialogues.log_in_mqtt)
