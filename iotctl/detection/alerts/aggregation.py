"""Add a batch of flows to the totals of their alerts, without Python work for each flow."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from iotctl.detection.alerts.alert import PORT_PROTOCOLS, Alert, Example
from iotctl.detection.alerts.conventions import MAX_DISTINCT_VALUES
from iotctl.detection.alerts.flows import VOLUME_FIELDS, get_flow
from iotctl.table.matrix import Indices

# Scores are ranked at this precision, and then by packet count. Of equal flows the last is the
# example, because the rate features of the first flows of a flood give misleading reasons.
SCORE_STEPS = 10_000
_PACKET_COUNT_RANGE = 1 << 40
MIN_FREQUENT_HOST_FLOWS = 20


def add_flows_to_alerts(
    flows: pl.DataFrame, alerts: Sequence[Alert], alert_indices: Indices, prefers_top_score: bool
) -> dict[int, Example]:
    """Add each row of `flows` to the entry of `alerts` that `alert_indices` selects.

    Return the new examples by row, for `Alert.select_example(prefers_top_score)`. The totals do
    not depend on the division into batches.
    """
    examples: dict[int, Example] = {}

    def get_example(row: int) -> Example:
        return examples.get(row) or examples.setdefault(row, Example(get_flow(flows, row)))

    indexed = flows.with_columns(alert=alert_indices).with_row_index("row")
    score_steps = (pl.col("score") * SCORE_STEPS).round().cast(pl.Int64)
    rank = pl.col("rank")
    totals = (
        indexed.lazy()
        .with_columns(
            rank=score_steps * _PACKET_COUNT_RANGE + pl.col("fwd_packets"),
            end_us=pl.col("start_us") + pl.col("duration_us"),
        )
        .group_by("alert")
        .agg(
            pl.len(),
            pl.max("end_us"),
            rank.max(),
            pl.col("row").filter(rank == rank.max()).last(),
            pl.sum(*VOLUME_FIELDS),
        )
    )
    for index, flow_count, end_us, top_rank, top_row, *volumes in _collect_rows(totals):
        alert = alerts[index]
        flow = alert.top_score_example.flow
        if top_rank >= round(flow.score * SCORE_STEPS) * _PACKET_COUNT_RANGE + flow.fwd_packets:
            alert.top_score_example = get_example(top_row)
        alert.flow_count += flow_count
        alert.end_us = max(alert.end_us, end_us)
        for name, volume in zip(VOLUME_FIELDS, volumes, strict=True):
            setattr(alert, name, getattr(alert, name) + volume)

    has_port = pl.col("protocol").is_in(PORT_PROTOCOLS) & (pl.col("dst_port") != 0)
    _update_counters(indexed, "dst_port", [alert.ports for alert in alerts], has_port)
    _update_counters(indexed, "protocol", [alert.protocols for alert in alerts])
    _update_counters(indexed, "dst_ip", [alert.targets for alert in alerts])
    _update_counters(indexed, "src_ip", [alert.sources for alert in alerts])
    voting_indices = [
        index
        for index, alert in enumerate(alerts)
        if not prefers_top_score or len(alert.sources) < MAX_DISTINCT_VALUES
    ]
    if voting_indices:
        votes = indexed.select("alert", "src_ip", "row").filter(
            pl.col("alert").is_in(voting_indices)
        )
        for index, row in _update_majority_votes(votes, alerts).items():
            alerts[index].majority_example = get_example(row)
    return examples


def add_frequent_hosts(
    flows: pl.DataFrame, alerts: Sequence[Alert], alert_indices: Indices
) -> None:
    """Add the hosts with MIN_FREQUENT_HOST_FLOWS in `flows` to the full counters of `alerts`.

    `alert_indices` is as in `add_flows_to_alerts`, which must have been called. The result depends
    on the division into batches, so this is only for provisional alerts.
    """
    for index, alert in enumerate(alerts):
        for column, counter in ("src_ip", alert.sources), ("dst_ip", alert.targets):
            if len(counter) >= MAX_DISTINCT_VALUES:
                counts = flows[column].filter(alert_indices == index).value_counts()
                frequent = counts.filter(pl.col("count") >= MIN_FREQUENT_HOST_FLOWS).sort(column)
                for host, count in frequent.iter_rows():
                    counter.setdefault(host, count)


def _collect_rows(query: pl.LazyFrame) -> Iterator[tuple[Any, ...]]:
    """Return the rows of `query`. For one batch, the streaming engine only adds overhead."""
    return query.collect(engine="in-memory").iter_rows()


def _update_majority_votes(votes: pl.DataFrame, alerts: Sequence[Alert]) -> dict[int, int]:
    """Continue the vote of each of `alerts` with the `src_ip` of its rows in `votes`.

    Return the `row` of each new example by alert index. An example is replaced whenever its
    source's lead reaches a power of two, because the first flows of a flood show no rate.
    """
    votes = votes.sort("alert", maintain_order=True)
    runs = votes.select(pl.struct("alert", "src_ip").rle().struct.unnest()).unnest("value")
    leaders = [alert.majority_example.flow.src_ip for alert in alerts]
    positions, run_end = {}, 0
    for run_length, index, source in runs.iter_rows():
        alert, run_end = alerts[index], run_end + run_length
        lead = alert.majority_lead
        if source == leaders[index]:
            alert.majority_lead += run_length
        elif run_length <= lead:
            alert.majority_lead -= run_length
            continue
        else:
            leaders[index], alert.majority_lead, lead = source, run_length - lead, 0
        power_of_two = 1 << alert.majority_lead.bit_length() - 1
        if power_of_two > lead:
            positions[index] = run_end - 1 - (alert.majority_lead - power_of_two)
    return dict(zip(positions, votes["row"].gather(list(positions.values())), strict=True))


def _update_counters(
    flows: pl.DataFrame, column: str, counters: Sequence[dict[Any, int]], *conditions: pl.Expr
) -> None:
    """Count the values of `column` in the `flows` that meet `conditions`.

    `counters` has an entry for each value of the column `alert`, which accepts no new key beyond
    MAX_DISTINCT_VALUES.
    """
    query = flows.lazy().filter(*conditions or [True])
    full_indices = [i for i, counter in enumerate(counters) if len(counter) >= MAX_DISTINCT_VALUES]
    if full_indices:
        values = [value for index in full_indices for value in counters[index]]
        known_values = pl.Series(values, dtype=flows.schema[column]).implode()
        query = query.filter(
            ~pl.col("alert").is_in(full_indices) | pl.col(column).is_in(known_values)
        )
    groups = query.group_by("alert", column, maintain_order=True).len()
    for index, value, count in _collect_rows(groups):
        counter = counters[index]
        if value in counter or len(counter) < MAX_DISTINCT_VALUES:
            counter[value] = counter.get(value, 0) + count
