"""Track how a TCP connection closes, and classify it by the flags that each side sent."""

from iotctl.capture.dtypes import BACKWARD, FORWARD, EndReason
from iotctl.capture.kernel.base import Record, kernel
from iotctl.capture.protocols import ACK, FIN, RST

FIN_BIT, SYN_BIT, RST_BIT, PSH_BIT, ACK_BIT, URG_BIT, ECE_BIT, CWR_BIT = range(8)
BOTH_FINS = 1 << FORWARD | 1 << BACKWARD
# The values of the column `tcp_state`, named as in Zeek's `conn_state`. 0 is not TCP.
S0, REJ, SH, RSTOS0, SHR, RSTRH, OTH, S1, S2, S3, RSTO, RSTR, SF = range(1, 14)


@kernel
def track_close(flow: Record, flags: int, direction: int) -> None:
    """Update the close state of `flow` for a packet with `flags` in `direction`."""
    if flags & FIN:
        flow.fin_directions |= 1 << direction
    elif flags & RST and not flow.close_reason:
        flow.close_reason = EndReason.RST.value
    elif flags & ACK and flow.fin_directions == BOTH_FINS and not flow.close_reason:
        flow.close_reason = EndReason.FIN.value


@kernel
def track_v4_close(flow: Record, flags: int, direction: int) -> bool:
    """Do as `track_close` by CICFlowMeter v4's rules. Return False if v4 discards the packet."""
    if flags & FIN and direction == FORWARD:
        is_repeated = flow.fin_directions != 0
        flow.fin_directions = 1
        return not is_repeated
    if flags & (FIN | RST):
        flow.close_reason = EndReason.FIN.value if flags & FIN else EndReason.RST.value
    return True


@kernel
def compute_tcp_state(flow: Record) -> int:
    """Return the state of the TCP connection `flow`."""
    fwd, bwd = flow.sides[FORWARD].flag_counts, flow.sides[BACKWARD].flag_counts
    if fwd[FIN_BIT] and bwd[FIN_BIT]:
        return SF
    if bwd[RST_BIT]:
        if not (fwd[SYN_BIT] or fwd[FIN_BIT]):
            return RSTRH
        return REJ if fwd[SYN_BIT] and not bwd[SYN_BIT] else RSTR
    if fwd[RST_BIT]:
        if bwd[SYN_BIT] or bwd[FIN_BIT]:
            return RSTO
        return RSTOS0 if fwd[SYN_BIT] else OTH
    if fwd[FIN_BIT]:
        return S2 if bwd[SYN_BIT] else SH
    if bwd[FIN_BIT]:
        return S3 if fwd[SYN_BIT] else SHR
    if fwd[SYN_BIT] and bwd[SYN_BIT]:
        return S1
    return S0 if fwd[SYN_BIT] and not flow.sides[BACKWARD].sizes.count else OTH


@kernel
def is_open_connection(flow: Record) -> bool:
    """Return True if both sides of `flow` have sent ACK, and neither has sent FIN or RST."""
    fwd, bwd = flow.sides[FORWARD].flag_counts, flow.sides[BACKWARD].flag_counts
    is_closing = fwd[FIN_BIT] | bwd[FIN_BIT] | fwd[RST_BIT] | bwd[RST_BIT] != 0
    return bool((fwd[ACK_BIT] != 0) & (bwd[ACK_BIT] != 0) & (not is_closing))


@kernel
def is_unsolicited_syn_ack(flow: Record) -> bool:
    """Return True if `flow` has only SYN+ACKs backward, and nothing but RSTs forward."""
    fwd, bwd = flow.sides[FORWARD], flow.sides[BACKWARD]
    has_only_syn_acks = bwd.flag_counts[SYN_BIT] == bwd.flag_counts[ACK_BIT] == bwd.sizes.count > 0
    return bool(has_only_syn_acks and fwd.flag_counts[RST_BIT] == fwd.sizes.count)


@kernel
def count_connection(meter: Record, flow: Record) -> None:
    """If the ended `flow` is an established connection, count it as one-way or two-way in `meter`.

    Scans and floods are one-way too, but they do not go on from a SYN to ACKs.
    """
    fwd, bwd = flow.sides[FORWARD], flow.sides[BACKWARD]
    syn_count = fwd.flag_counts[SYN_BIT] + bwd.flag_counts[SYN_BIT]
    ack_count = fwd.flag_counts[ACK_BIT] + bwd.flag_counts[ACK_BIT]
    if fwd.flag_counts[ACK_BIT] and bwd.flag_counts[ACK_BIT]:
        meter.two_way_count += 1
    elif syn_count and ack_count > syn_count and not (fwd.sizes.count and bwd.sizes.count):
        meter.one_way_count += 1
