"""The evidence that flagged flows give for an incident, and the amount that opens one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from iotctl.table.roles import CAPTURE, LABEL, PREDICTION, SCORE, TIMESTAMP

# The evidence of flows is summed over this period.
EVIDENCE_WINDOW_US = 300_000_000
MAX_SCORE_EVIDENCE, MAX_PACKET_FACTOR = 4, 4
# The maximum is about ten confident flows. A higher threshold would hide small attacks.
MIN_EVIDENCE_THRESHOLD, MAX_EVIDENCE_THRESHOLD = 1.0, 25.0
# A threshold exceeds the benign sums below it by a factor in this range. Rounding cannot bridge
# the minimum; the maximum keeps attacks detectable that are smaller than the validation rows'.
MIN_MARGIN, MAX_MARGIN = 1.01, 1.5
# If the attacks allow it, a threshold reaches this much, which one small flow cannot give.
MULTIPLE_FLOW_EVIDENCE = 6
FALSE_ALERT_COST = 2  # relative to one missed episode
# Other benign traffic is more varied than the validation rows, so the margin disregards the
# weakest episodes.
WEAK_EPISODE_FRACTION = 0.1
HOST_COLUMNS = ("src_ip", "dst_ip")
PACKET_COLUMN = "fwd_packets"
FLOW_COLUMNS = (TIMESTAMP, CAPTURE, *HOST_COLUMNS)


def compute_evidence(scores: ArrayLike, packet_counts: ArrayLike = 1) -> NDArray[np.float64]:
    """Return the evidence of flagged flows with `scores` and forward `packet_counts`.

    It is 1 at a score of 0.9, 2 at 0.99, and at most 4. That is doubled at 100 packets, tripled at
    1,000 and at most quadrupled, so that one flooding socket can open an incident.
    """
    benign_probabilities: Any = 1 - np.asarray(scores, np.float64)
    factors = np.log10(np.clip(packet_counts, 10, 10**MAX_PACKET_FACTOR))
    return -np.log10(np.maximum(benign_probabilities, 10.0**-MAX_SCORE_EVIDENCE)) * factors


def compute_evidence_thresholds(
    flagged: pl.DataFrame, attack_classes: Sequence[str], benign_classes: Sequence[str]
) -> dict[str, float]:
    """Return the evidence that opens an incident of each of `attack_classes`.

    `flagged` holds `FLOW_COLUMNS`, `label`, `prediction`, `score` and at best `PACKET_COLUMN` of
    the flagged validation flows. Evidence is summed for each class, capture and source, and
    likewise for each destination. Each capture then has a peak sum for each predicted class: that
    of its flows in `benign_classes`, and that of its flows that do have the class.
    """
    packet_counts = flagged[PACKET_COLUMN].fill_null(1) if PACKET_COLUMN in flagged else 1
    flows = flagged.with_columns(
        evidence=compute_evidence(flagged[SCORE].to_numpy(), packet_counts),
        is_false=pl.col(LABEL).is_in(list(benign_classes)),
    )
    flows = flows.filter(pl.col("is_false") | (pl.col(LABEL) == pl.col(PREDICTION)))
    flows = flows.drop_nulls(TIMESTAMP).sort(TIMESTAMP, maintain_order=True)
    keys = (PREDICTION, "is_false", CAPTURE)
    window_sum = pl.col("evidence").rolling_sum_by(TIMESTAMP, f"{EVIDENCE_WINDOW_US}us")
    sums = pl.max_horizontal(window_sum.over(*keys, host) for host in HOST_COLUMNS)
    peaks = flows.with_columns(peak=sums).group_by(keys).agg(pl.max("peak"))

    def get_peaks(name: str, is_false: bool) -> NDArray[np.float64]:
        return peaks.filter(prediction=name, is_false=is_false)["peak"].sort().to_numpy()

    return {
        name: choose_threshold(get_peaks(name, True), get_peaks(name, False))
        for name in attack_classes
    }


def choose_threshold(benign_peaks: NDArray[np.float64], attack_peaks: NDArray[np.float64]) -> float:
    """Return the threshold that best separates the sorted `benign_peaks` and `attack_peaks`.

    It is the geometric mean of the lowest value at which false alerts and misses cost least, and
    of a low quantile of the attack peaks above that value.
    """
    candidates = np.append(0, benign_peaks * MIN_MARGIN).clip(MIN_EVIDENCE_THRESHOLD)
    candidates = candidates[candidates <= MAX_EVIDENCE_THRESHOLD]
    false_alert_counts = len(benign_peaks) - np.searchsorted(benign_peaks, candidates)
    miss_counts = np.searchsorted(attack_peaks, candidates)
    best = int(np.argmin(FALSE_ALERT_COST * false_alert_counts + miss_counts))
    low = float(candidates[best])
    detected_peaks = attack_peaks[miss_counts[best] :]
    high = float(np.quantile(detected_peaks, WEAK_EPISODE_FRACTION)) if len(detected_peaks) else low
    limit = min(max(MAX_MARGIN * low, MULTIPLE_FLOW_EVIDENCE), MAX_EVIDENCE_THRESHOLD)
    return round(min(math.sqrt(low * high), limit), 3)
