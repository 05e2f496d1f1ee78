"""Forged ARP messages that bind another host's address to the attacker's MAC."""

from iotctl.capture.protocols import ARP, ARP_REPLY, ARP_REQUEST
from iotctl.simulation.conversations import open_portless
from iotctl.simulation.site import MAX_ATTACK_SECONDS, Site


def _poison_caches(site: Site, operation: int, min_count: int) -> None:
    """Send at least `min_count` forged messages of `operation` to a victim and to its peer."""
    random, attacker = site.random, site.draw_host()
    victim = site.draw_host(attacker)
    owner = site.gateway if random.draw_boolean(0.7) else site.draw_host(victim)
    if owner in (attacker, victim):  # too few hosts: an unknown device attacks
        owner = site.gateway if victim != site.gateway else attacker
        attacker = next(h for h in site.subnet.tolist() if h not in (owner, victim))
    interval = 1 / site.draw_attack_rate(0.08, 10)
    count = min(random.draw_count(min_count, 400), int(MAX_ATTACK_SECONDS / interval) + 1)
    if random.draw_boolean(0.2):
        count = min_count
    # The forgery is visible as a conflict only if the owner's own messages are captured.
    if count < 4 or operation == ARP_REQUEST or random.draw_boolean(0.6):
        start = site.attack_start * (1 - random.draw_scale(0.001, 1))
        asker, answerer = random.sample((owner, random.choice((victim, attacker))), 2)
        genuine = open_portless(site, ARP, start, asker, answerer).set_fields(is_attack=False)
        period = random.draw_scale(20, 600)
        genuine.exchange_messages((), (), int(count * interval / period) + 1, period)
    for claimed, deceived in ((owner, victim), (victim, owner))[: random.randint(1, min(count, 2))]:
        forged = open_portless(site, ARP, site.attack_start + 0.2, claimed, deceived)
        forged.set_fields(client_impostor=attacker).send((), operation, count, interval)
        if operation == ARP_REQUEST:
            forged.wait((1 - count) * interval).send_reply(count=count, interval=interval)


def forge_replies(site: Site) -> None:
    """Send ARP replies that nobody requested: a single one, or hundreds."""
    _poison_caches(site, ARP_REPLY, 1)


def forge_requests(site: Site) -> None:
    """Send ARP requests with a forged sender, which the victim also stores."""
    _poison_caches(site, ARP_REQUEST, 10)
