"""Use the meaning of the attack classes of `simulate` to correct a flow's class and direction."""

import numpy as np
import polars as pl

from iotctl.capture.protocols import ARP, ICMP, ICMPV6, TCP, UDP
from iotctl.detection.alerts.conventions import AMPLIFICATION, ARP_SPOOF, FLOOD, TUNNEL
from iotctl.detection.alerts.flows import get_protocols
from iotctl.detection.alerts.tunnels import find_tunnel_floods
from iotctl.inference.detector import Detector
from iotctl.table.roles import PREDICTION
from iotctl.table.steps.simulation import SIMULATE_STEP

DNS_PORT = 53
UNSOLICITED_SYN_ACK, ARP_CONFLICT_MAC = "unsolicited_syn_ack", "arp_conflict_mac"

_PROTOCOL = pl.col("protocol")
_IS_DNS = (pl.col("src_port") == DNS_PORT) | (pl.col("dst_port") == DNS_PORT)
# The flows that can belong to each class. Any flow can belong to a class that is not listed.
_CLASS_CONDITIONS = {
    FLOOD: _PROTOCOL != ARP,
    AMPLIFICATION: _PROTOCOL.is_in([TCP, UDP]),
    "slow-dos": _PROTOCOL == TCP,
    "bruteforce": _PROTOCOL == TCP,
    ARP_SPOOF: _PROTOCOL == ARP,
    TUNNEL: _PROTOCOL.is_in([ICMP, ICMPV6]) | _IS_DNS,
}
_COLUMN_PAIRS = (
    *((f"src_{name}", f"dst_{name}") for name in ("ip", "port", "mac")),
    *((f"fwd_{name}", f"bwd_{name}") for name in ("packets", "payload_bytes")),
    ("outer_src_ip", "outer_dst_ip"),
)


def correct_classes(scored: pl.DataFrame, detector: Detector) -> pl.Series:
    """Return the `prediction` of `scored`, with each attack class consistent with its protocol.

    An impossible class, such as `arp-spoof` for a TCP flow, is replaced by the most probable of
    the possible ones, and every attack with random inner addresses is a `flood`. This applies only
    if `detector` was trained on simulated traffic, because the same names can have other meanings
    in a user's own labels.
    """
    manifest, predictions = detector.manifest, scored[PREDICTION]
    is_simulated = manifest.recipe.find_last_step(SIMULATE_STEP) is not None
    if not is_simulated or not {"src_port", "dst_port"}.issubset(scored.columns):
        return predictions
    if FLOOD in manifest.classes and (is_tunnel_flood := find_tunnel_floods(scored)).any():
        predictions = predictions.set(is_tunnel_flood & ~predictions.is_in(manifest.benign), FLOOD)
    flows = scored.select(predictions, "src_port", "dst_port", protocol=get_protocols(scored))
    is_impossible = pl.any_horizontal(
        (pl.col(PREDICTION) == name) & ~condition for name, condition in _CLASS_CONDITIONS.items()
    )
    rows = flows.select(pl.arg_where(is_impossible)).to_series()
    if rows.is_empty():
        return predictions
    is_possible = flows[rows].select(
        _CLASS_CONDITIONS.get(name, _PROTOCOL.is_not_null()).fill_null(False).alias(str(index))
        for index, name in enumerate(manifest.classes)
    )
    probabilities = detector.predict_probabilities(detector.build_matrix(scored[rows]))
    # If no attack class is possible, the most probable one is retained.
    ranks = np.where(manifest.rule.is_benign, -1, probabilities + 2.0 * is_possible.to_numpy())
    return predictions.clone().scatter(rows, pl.Series(manifest.classes)[ranks.argmax(axis=1)])


def normalize_flow_direction(scored: pl.DataFrame) -> pl.DataFrame:
    """Return `scored` with the attacker as the source of each flow.

    The endpoints and volumes of reversed flows are exchanged. A forged ARP packet can join a flow
    of the address's true owner, so the forger's MAC address replaces `src_mac`.
    The result is for reports and allow rules. It is not a valid input of a model.
    """
    column_names = set(scored.columns)
    has_forgery = column_names >= {ARP_CONFLICT_MAC, "src_mac"} and scored[ARP_CONFLICT_MAC].count()
    is_reversed = _find_reversed_reflections(scored)
    if has_forgery and column_names >= {"dst_mac", "fwd_packets", "bwd_packets"}:
        is_reversed |= _find_reversed_forgeries(scored)
    if is_reversed.any():
        scored = scored.with_columns(
            pl.when(is_reversed).then(opposite).otherwise(name).alias(name)
            for pair in _COLUMN_PAIRS
            if column_names.issuperset(pair)
            for name, opposite in (pair, pair[::-1])
        )
    if has_forgery:
        scored = scored.with_columns(src_mac=pl.coalesce(ARP_CONFLICT_MAC, "src_mac"))
    return scored


def _find_reversed_reflections(scored: pl.DataFrame) -> pl.Series:
    """Return the mask of the rows of `scored` whose source is the victim of a reflection.

    The flow meter makes the receiver of a SYN-ACK the source. A UDP reflection is reversed if the
    capture contains the forged request, which has the victim's address.
    """
    is_reversed, column_names = pl.repeat(False, len(scored), eager=True), set(scored.columns)
    if UNSOLICITED_SYN_ACK in column_names:
        is_reversed |= scored[UNSOLICITED_SYN_ACK].cast(pl.Int64, strict=False).eq_missing(1)
    is_amplification = scored[PREDICTION].eq_missing(AMPLIFICATION)
    if column_names >= {"fwd_payload_bytes", "bwd_payload_bytes"} and is_amplification.any():
        is_reversed |= is_amplification & (
            scored["bwd_payload_bytes"] > scored["fwd_payload_bytes"]
        ).fill_null(False)
    return is_reversed


def _find_reversed_forgeries(scored: pl.DataFrame) -> pl.Series:
    """Return the mask of the ARP rows of `scored` in which the destination's address was forged.

    That happens if the victim's request opened the flow. Genuine requests and replies are equal in
    number, so the forged side has more packets.
    """
    forger = pl.col(ARP_CONFLICT_MAC)
    has_more_replies = pl.col("bwd_packets") > pl.col("fwd_packets")
    is_reversed = (forger != pl.col("src_mac")) & ((forger == pl.col("dst_mac")) | has_more_replies)
    return scored.select(is_reversed.fill_null(False)).to_series()
