"""Inference of which columns are context, from their names and from a sample of their values."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from iotctl.capture.columns import CONTEXT, FEATURES
from iotctl.datasets.column_names import SOURCE_PREFIX, TIME_NAMES, get_canonical_name
from iotctl.datasets.names import normalize_name
from iotctl.datasets.profiles import Profile
from iotctl.datasets.times import parse_times
from iotctl.table.roles import LABEL, RESERVED, ROW_ID

# The reasons why a column is context, as the import step stores them.
DUPLICATES_LABEL = "duplicates the label"
COUNTER = "a row counter"
ADDRESS = "an address"
TIME = "a time"
IDENTIFIER = "an identifier"
MIN_ROWS = 12
# A column duplicates the label if the conditional entropy is below this fraction of the entropy.
MAX_RESIDUAL_ENTROPY = 0.02

_NAME_PATTERNS = {
    DUPLICATES_LABEL: r"(?!.*(flow|mpls|dns|ipv6|len|count|bytes)).*label.*|(sub)?cat(egory)?"
    r"|class(es|name|id|\d)?|target|groundtruth"
    r"|(is)?(attack|malicious|anomaly|anomalous|benign|intrusion)"
    r"(sub)?(type|cat|category|class|name|id|flag|family|code|tool)?",
    COUNTER: r"index\d*|idx|level0|no|nr|seq|pkseqid|(row|record|frame|packet)(no|num|number|id)"
    r"|row|record",
    IDENTIFIER: r"id|uu?id|(flow|session|conn|connection|community|device|stream)(id|key)"
    r"|(tcp|udp|ip|ipv6|eth)?stream(index)?|(s|d|src|dst)?ipid|dns(query|trans)?id|icmpident(le)?"
    r"|(mqttmsg|coapm|mbtcptrans)id|dataset(name|id)?|(source|src)file|filename|sourcedataset",
    "a random number or checksum": r".*(seq|ack)raw|[sd]tcpb|(src|dst)tcpbase"
    r"|(tcp)?(raw(seq|ack)|(seq|sequence|acknowledge?ment)(no|num|number))"
    r"|(ip|tcp|udp|icmp|icmpv6|igmp)?(checksum|chk?sum|cksum)(calculated)?|(eth|wlan|wpan)fcs",
    ADDRESS: r"(src|source|dst|dest|destination|client|server|remote|local|[sd])"
    r"(ip|mac|addr|address|oui)\d?|(ip|mac)(addr|address)|mac|eth(src|dst)"
    r"|outer(src|dst)ip",
    "a port": r"(tcp|udp|sctp|l4|nat|postnat|xlate|inner|outer)?(src|source|dst|dest|destination"
    r"|client|cli|server|srv|orig|resp|peer|remote|local|target|from|to|[sdc])?(transport)?po?rt"
    r"(src|source|dst|dest|no|num|number)?\d?|[sd]pt?|tcpudp(src|dst)port|(src|dst)pt|tp(src|dst)",
    TIME: "|".join(TIME_NAMES) + r"|.*timestamp.*|ltime|(end|last|stop)time|.*(first|last)seen.*"
    r"|flowend(milliseconds)?|epoch|(frame|tcp|udp)?(timerelative|relativetime)|frametimeutc",
    "simulation metadata": r"scenario|episode|splitgroup|sampleweight",
}
# A column with such a name is measured, so it is a feature even if it determines the label.
_MEASUREMENT_NAME = re.compile(
    r"(?!.*(attack|label)).*(proto|tcp|udp|icmp|dns|http|mqtt|coap|modbus|msg|message|packet|pkt"
    r"|frame|bytes|length|service|device|sensor|request|query|function|opcode|ttl|flags|tls|ssl"
    r"|dhcp|wlan|wpan|zbee).*|(arp|eth|ip|ntp|ssh).*|(conn)?state|flag"
)
# A numeric column with such a name may encode subclasses.
_CLASS_CODE_NAME = re.compile(
    r"(attack|traffic|sub|fine)*(type|class|cat|category|kind)(id|code|no|num|number|enc\w*)?"
)
_ADDRESS_PATTERN = r"(?i)^(\d{1,3}(\.\d{1,3}){3}|([0-9a-f]{0,4}:){3,7}[0-9a-f.]*|.*::[0-9a-f.:]*|([0-9a-f]{2}-){5}[0-9a-f]{2})$"  # noqa: E501
_KNOWN_FEATURES = {column.name for column in FEATURES} | {"proto"}
_KNOWN_CONTEXT = {column.name for column in CONTEXT}


def find_context_by_name(
    schema: Mapping[str, pl.DataType], profile: Profile
) -> tuple[dict[str, str], list[str]]:
    """Classify the columns of `schema` by name, dtype and `profile`.

    Returns the reason for each context column, and the columns whose role depends on their values.
    """
    label_columns = {get_canonical_name(name, profile) for name in profile.labels}
    known = {*_KNOWN_FEATURES, *profile.canonical_names.values()}
    reasons, undecided = {}, []
    for name, dtype in schema.items():
        if name in RESERVED:
            continue
        reason = DUPLICATES_LABEL if name in label_columns else profile.context_reasons.get(name)
        if reason is None and (
            name not in known or normalize_name(name) in TIME_NAMES or name in _KNOWN_CONTEXT
        ):
            reason = _find_reason_by_name(name)
        if reason is None and not (dtype.is_numeric() or dtype in (pl.String, pl.Boolean)):
            reason = TIME if dtype.is_temporal() else "neither numeric nor text"
        if reason:
            reasons[name] = reason
        elif name not in known:
            undecided.append(name)
    return reasons, undecided


def _find_reason_by_name(name: str) -> str | None:
    """Return the reason why a column called `name` is context, or None."""
    key = normalize_name(name.removeprefix(SOURCE_PREFIX))
    for reason, pattern in _NAME_PATTERNS.items():
        if re.fullmatch(pattern, key):
            return reason
    if name in _KNOWN_CONTEXT:
        return "row metadata"
    if name.startswith(SOURCE_PREFIX) and key.rstrip("0123456789") in map(normalize_name, RESERVED):
        return "a reserved name"
    return "a model's output" if re.match(r"p\..+\..", name) else None


def find_context_by_values(
    sample: pl.DataFrame, names: Iterable[str], row_count: int
) -> dict[str, str]:
    """Return the reason for each of the columns `names` that `sample` shows to be context.

    `row_count` is the size of the sampled table.
    """
    reasons = {
        name: _find_reason_by_values(sample, name, row_count) for name in names if sample.height
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _find_reason_by_values(sample: pl.DataFrame, name: str, row_count: int) -> str | None:
    """Return why the column `name` in a `sample` of `row_count` rows is context, or None."""
    values = sample[name].drop_nulls()
    if values.is_empty():
        return None
    distinct_count = values.n_unique()
    if values.dtype == pl.String:
        nonzero = values.filter(values != "0")
        if nonzero.str.contains(_ADDRESS_PATTERN).sum() > len(nonzero) / 2:
            return ADDRESS
        if nonzero.str.contains(r"\d\d?:\d\d|^\d+[-/]\d+[-/]\d+$").sum() > 0.9 * len(nonzero):
            return TIME
        if len(values) >= 4 * MIN_ROWS and distinct_count > 0.9 * len(values):
            return IDENTIFIER
    elif is_epoch_time(values):
        return TIME
    elif distinct_count >= MIN_ROWS and _is_counter(sample[name], sample[ROW_ID], row_count):
        return COUNTER
    is_constant = distinct_count + sample[name].has_nulls() == 1
    if is_constant or _MEASUREMENT_NAME.fullmatch(normalize_name(name)):
        return None
    return DUPLICATES_LABEL if _is_label_duplicate(sample, name) else None


def is_epoch_time(values: pl.Series) -> bool:
    """Return whether `values` are Unix times that span at most five years, before 2050."""
    if not values.dtype.is_numeric() or not float(values.cast(pl.Float64).min() or 0) > 9e8:  # type: ignore[arg-type]
        return False
    years = parse_times(values)[0].dt.year().to_numpy()
    return bool(np.ptp(years) <= 5 and years.max() < 2050)


def _is_counter(column: pl.Series, row_ids: pl.Series, row_count: int) -> bool:
    """Return whether `column`, sampled at `row_ids`, numbers the table's `row_count` rows."""
    values = column.cast(pl.Float64).to_numpy()
    if (values != np.floor(values)).any():
        return False
    value_steps, row_steps = np.diff(values), np.diff(row_ids.to_numpy())
    if np.mean(value_steps == row_steps) > 0.9:
        return True
    if len(values) < 100:
        return False
    # After filtering, a counter still increases; after shuffling, it is still a permutation.
    is_filtered = np.mean(value_steps > 0) > 0.98 and len(np.unique(value_steps / row_steps)) > 2
    is_shuffled = column.is_unique().all() and 0.9 * row_count < np.ptp(values) < 1.1 * row_count
    return bool(is_filtered or is_shuffled)


def _is_label_duplicate(sample: pl.DataFrame, name: str) -> bool:
    """Return whether the column `name` of `sample` leaks the label.

    It does if the label determines it, as with a binary flag, or if it is categorical and
    determines the label, as with a subcategory.
    """
    labelled = pl.DataFrame([sample[name], sample[LABEL]]).filter(sample[LABEL] != "")
    if labelled.height < max(MIN_ROWS, 4 * sample[name].n_unique()):
        return False
    pairs = labelled.to_struct()
    column_entropy, label_entropy, joint_entropy = (
        _compute_entropy(series) for series in (labelled[name], labelled[LABEL], pairs)
    )
    if labelled.height < 4 * pairs.n_unique():
        return False
    may_refine_label = sample[name].dtype == pl.String or bool(
        _CLASS_CODE_NAME.fullmatch(normalize_name(name))
    )
    return joint_entropy - label_entropy < MAX_RESIDUAL_ENTROPY * column_entropy or (
        may_refine_label and joint_entropy - column_entropy < MAX_RESIDUAL_ENTROPY * label_entropy
    )


def _compute_entropy(values: pl.Series) -> float:
    """Return the Shannon entropy of the frequencies of `values`."""
    return values.unique_counts().entropy() or 0.0
