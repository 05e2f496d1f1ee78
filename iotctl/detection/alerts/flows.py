"""The fields of a flagged flow that alerts report, and their extraction from scored rows."""

from operator import attrgetter
from typing import NamedTuple

import polars as pl

from iotctl.capture.protocols import ICMP, ICMPV6
from iotctl.capture.stats import HostNames
from iotctl.datasets.protocols import parse_protocols
from iotctl.detection.alerts.conventions import compute_id
from iotctl.detection.alerts.tunnels import TUNNEL_COLUMNS, find_tunnel_floods
from iotctl.errors import IotctlError, format_list
from iotctl.prepare.flow_index import resolve_column
from iotctl.table.roles import CAPTURE, PREDICTION, SCORE, TIMESTAMP

UNKNOWN = -1  # the protocol, ICMP type or ICMP code of a row that has none
ENDPOINT_FIELDS = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol")
VOLUME_FIELDS = ("fwd_packets", "bwd_packets", "fwd_payload_bytes", "bwd_payload_bytes")
# The table columns that an alert copies, each with the value that replaces a missing one.
_COLUMN_DEFAULTS: dict[str, int | str] = {
    **dict.fromkeys((CAPTURE, "src_ip", "dst_ip", "src_mac", "dst_mac"), ""),
    **dict.fromkeys(("protocol", "icmp_type", "icmp_code"), UNKNOWN),
    **dict.fromkeys(("duration_us", "src_port", "dst_port", *VOLUME_FIELDS), 0),
}
# Every column that `build_flow_frame` reads from the flow meter.
FLOW_COLUMNS = (TIMESTAMP, *_COLUMN_DEFAULTS, *TUNNEL_COLUMNS)
_ZEEK_COLUMN = "conn_state"  # identifies a table as Zeek's conn.log

_get_flow_key = attrgetter("start_us", *ENDPOINT_FIELDS)


class Flow(NamedTuple):
    """A flagged flow of the class `label`, from the attacker to the target.

    A missing text value is empty. `inner_flow` is set if the endpoints are those of a tunnel: it
    holds the ENDPOINT_FIELDS of the packets inside, separated by spaces.
    """

    label: str
    score: float
    start_us: int
    duration_us: int
    capture: str
    src_ip: str
    src_port: int
    dst_ip: str
    dst_port: int
    protocol: int
    icmp_type: int
    icmp_code: int
    fwd_packets: int
    bwd_packets: int
    fwd_payload_bytes: int
    bwd_payload_bytes: int
    src_mac: str = ""
    dst_mac: str = ""
    src_name: str = ""
    dst_name: str = ""
    inner_flow: str = ""

    @property
    def id(self) -> int:
        """A hash of the flow key, independent of run and model."""
        return compute_id(repr(_get_flow_key(self)) + self.inner_flow)


def get_flow(flows: pl.DataFrame, row: int) -> Flow:
    """Return the flow at index `row` of `flows`, whose first columns are the fields of `Flow`."""
    return Flow._make(flows.row(row)[: len(Flow._fields)])


def add_host_names(flow: Flow, host_names: HostNames) -> Flow:
    """Return `flow` with the `host_names` that its MAC addresses had when it ended.

    A later name is ignored, because whether it has been read yet depends on the batch size.
    """
    if not host_names:
        return flow
    end_us = flow.start_us + flow.duration_us
    src_name, dst_name = (
        next((name for time_us, name in reversed(host_names.get(mac, ())) if time_us <= end_us), "")
        for mac in (flow.src_mac, flow.dst_mac)
    )
    return flow._replace(src_name=src_name, dst_name=dst_name)


def find_missing_alert_columns(schema: pl.Schema) -> list[str]:
    """Return the columns that alerts require and `schema` does not contain."""
    missing = [name for name in ("src_ip", "dst_ip") if name not in schema]
    return missing if schema.get(TIMESTAMP) == pl.Datetime else [TIMESTAMP, *missing]


def get_start_times(rows: pl.DataFrame) -> pl.Series:
    """Return the start times of `rows` in microseconds; fail if `rows` cannot yield alerts."""
    if missing := find_missing_alert_columns(rows.schema):
        raise IotctlError(
            "alerts require times and addresses, and the input has no column "
            f"{format_list(missing)}; use --format parquet or csv"
        )
    return rows[TIMESTAMP].dt.epoch("us").fill_null(0)


def get_protocols(rows: pl.DataFrame) -> pl.Series:
    """Return the protocol number of each of `rows`, or UNKNOWN."""
    name = resolve_column("protocol", rows.columns)
    if name not in rows.columns:
        return pl.repeat(UNKNOWN, len(rows), dtype=pl.Int64, eager=True)
    return parse_protocols(rows[name]).fill_null(UNKNOWN)


def build_flow_frame(scored: pl.DataFrame) -> pl.DataFrame:
    """Convert `scored` to the fields of `Flow`, with defaults for columns that it does not have."""
    column_names = set(scored.columns)
    columns = {
        "label": pl.col(PREDICTION),
        "score": pl.col(SCORE).cast(pl.Float64),
        "start_us": pl.lit(get_start_times(scored)),
        **dict.fromkeys(("src_name", "dst_name", "inner_flow"), pl.lit("")),
    }
    for name, default in _COLUMN_DEFAULTS.items():
        column = pl.col(name) if name in column_names else pl.lit(None)
        dtype = pl.String if isinstance(default, str) else pl.Int64
        columns[name] = column.cast(dtype, strict=False).fill_null(default)
    columns["protocol"] = pl.lit(get_protocols(scored))
    if _ZEEK_COLUMN in column_names and "icmp_type" not in column_names:
        is_icmp = columns["protocol"].is_in([ICMP, ICMPV6])  # its ports hold the type and code
        for name, port_name in ("icmp_type", "src_port"), ("icmp_code", "dst_port"):
            columns[name] = pl.when(is_icmp).then(columns[port_name]).otherwise(UNKNOWN)
    if (is_tunnel_flood := find_tunnel_floods(scored)).any():
        columns |= _select_outer_endpoints(columns, is_tunnel_flood)
    return scored.select(**{name: columns[name] for name in Flow._fields})


def _select_outer_endpoints(columns: dict[str, pl.Expr], mask: pl.Series) -> dict[str, pl.Expr]:
    """Return replacements for `columns` that have the tunnel's endpoints in the rows of `mask`."""
    replacements = {
        "src_ip": pl.col("outer_src_ip"),
        "dst_ip": pl.col("outer_dst_ip"),
        "protocol": pl.col("outer_protocol").cast(pl.Int64),
        "inner_flow": pl.concat_str([columns[name] for name in ENDPOINT_FIELDS], separator=" "),
        **dict.fromkeys(("src_port", "dst_port"), pl.lit(0)),
    }
    return {
        name: pl.when(mask).then(value).otherwise(columns[name])
        for name, value in replacements.items()
    }
