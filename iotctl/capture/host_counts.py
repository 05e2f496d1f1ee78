"""The columns of the host context: which earlier flows each one counts, and in which window."""

from typing import NamedTuple

WINDOWS_S = (2, 60, 600)
SHORT, MEDIUM, LONG = range(3)  # indices into `WINDOWS_S`

# A flow is counted in one counter of each role. The role determines the counter's key.
(
    SOURCE,  # the source address
    DESTINATION,  # the destination address
    PAIR,  # both addresses
    SWEEP,  # the source address and the destination port
    SERVICE,  # the destination address and port
    CLIENT,  # both addresses and the destination port
    OUTER_SOURCE,  # a tunnel's source address; only for flows inside a tunnel
    OUTER_DESTINATION,  # a tunnel's destination address
    ARP_SOURCE,  # the source address, counting ARP conflicts instead of flows
    ARP_DESTINATION,  # the same counters, looked up by the destination address
) = range(10)

# The statistics of a counter. The first eight are also the bits of a flow's status flags.
FLOWS, UNANSWERED, RESET, EMPTY, FAILED, ERROR, OPEN, UNUSUAL_DNS, PEERS, PORTS = range(10)


class HostCount(NamedTuple):
    """The column `name`, which has the `statistic` of the counter `role` in `window`.

    A fraction is divided by the counter's number of flows.
    """

    name: str
    role: int
    statistic: int
    window: int
    meaning: str
    is_fraction: bool = False


# For each role: the prefix of its columns, and the flows that it counts.
_ROLES = {
    SOURCE: ("src", "from the source"),
    DESTINATION: ("dst", "to the destination"),
    PAIR: ("pair", "from the source to the destination"),
    SWEEP: ("sweep", "from the source to this port of any host"),
    SERVICE: ("service", "to this port of the destination"),
    CLIENT: ("client", "from the source to this port of the destination"),
    OUTER_SOURCE: ("outer_src", "tunnelled from `outer_src_ip`"),
    OUTER_DESTINATION: ("outer_dst", "tunnelled to `outer_dst_ip`"),
}
# For each statistic: its part of a column's name, and the start of the column's description.
_STATISTICS = {
    FLOWS: ("flows", "Flows"),
    PEERS: ("peers", "Distinct other hosts of the flows"),
    PORTS: ("ports", "Distinct ports of the flows"),
    UNANSWERED: ("unanswered_share", "Unanswered fraction of the flows"),
    RESET: ("reset_share", "Fraction with a RST of the flows"),
    EMPTY: ("empty_share", "Fraction without payload of the flows"),
    FAILED: ("failed_flows", "Failed flows"),
    ERROR: ("error_flows", "Flows with an application error"),
    OPEN: ("open_flows", "Open TCP connections begun"),
    UNUSUAL_DNS: ("unusual_dns_flows", "Flows with an unusual DNS query"),
}


def _define_counts(window: int, statistics_by_role: dict[int, tuple[int, ...]]) -> list[HostCount]:
    """Return the columns of `statistics_by_role` in `window`."""
    seconds = WINDOWS_S[window]
    return [
        HostCount(
            f"{_ROLES[role][0]}_{_STATISTICS[statistic][0]}_{seconds}s",
            role,
            statistic,
            window,
            f"{_STATISTICS[statistic][1]} {_ROLES[role][1]} in the last {seconds} s",
            is_fraction=statistic in (UNANSWERED, RESET, EMPTY),
        )
        for role, statistics in statistics_by_role.items()
        for statistic in statistics
    ]


_HOST_STATISTICS = (FLOWS, PEERS, PORTS, UNANSWERED, RESET, EMPTY)
_BASIC_STATISTICS = {
    SOURCE: _HOST_STATISTICS,
    DESTINATION: _HOST_STATISTICS,
    PAIR: (FLOWS,),
    SERVICE: (FLOWS,),
}
_ARP_MEANING = "ARP claims that moved the {}'s address to another MAC in the last 60 s"

# Checkpoints store a flow's counts in this order.
HOST_COUNTS = (
    *_define_counts(SHORT, _BASIC_STATISTICS),
    *_define_counts(MEDIUM, _BASIC_STATISTICS),
    HostCount("src_arp_conflicts", ARP_SOURCE, FLOWS, MEDIUM, _ARP_MEANING.format("source")),
    HostCount(
        "dst_arp_conflicts", ARP_DESTINATION, FLOWS, MEDIUM, _ARP_MEANING.format("destination")
    ),
    *_define_counts(
        MEDIUM,
        {
            SOURCE: (FAILED, ERROR),
            DESTINATION: (ERROR,),
            PAIR: (PORTS, FAILED),
            SWEEP: (FLOWS, PEERS, FAILED),
            SERVICE: (PEERS, FAILED, OPEN),
            CLIENT: (FLOWS, ERROR, OPEN),
            OUTER_SOURCE: (FLOWS,),
            OUTER_DESTINATION: (FLOWS, FAILED),
        },
    ),
    *_define_counts(
        LONG,
        {
            SOURCE: (FLOWS, PEERS, PORTS, FAILED, ERROR),
            PAIR: (PORTS, FAILED),
            SWEEP: (FLOWS, PEERS, FAILED),
            CLIENT: (FLOWS, ERROR, UNUSUAL_DNS),
        },
    ),
)
# Fractions whose two terms are both in `HOST_COUNTS`, so that a flow stores nothing more for them.
_DERIVED_FRACTIONS = tuple(
    count._replace(
        name=count.name.replace("_flows_", "_share_"),
        meaning=f"`{count.name}` divided by `{_ROLES[count.role][0]}_flows_600s`",
        is_fraction=True,
    )
    for count in HOST_COUNTS
    if count.window == LONG
    and (count.role, count.statistic) in ((SWEEP, FAILED), (CLIENT, ERROR), (CLIENT, UNUSUAL_DNS))
)
HOST_COLUMNS = (*HOST_COUNTS, *_DERIVED_FRACTIONS)
