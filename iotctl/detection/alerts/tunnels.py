"""Recognize the flows of a tunnelled flood, whose inner addresses identify no host."""

import polars as pl

from iotctl.capture.protocols import ARP, GRE, UDP

TUNNEL_COLUMNS = (
    *("outer_src_ip", "outer_dst_ip", "outer_protocol", "outer_dst_failed_flows_60s"),
    *("src_flows_60s", "dst_flows_60s", "dst_ip", "protocol", "fwd_packets", "bwd_packets"),
)


def find_tunnel_floods(rows: pl.DataFrame) -> pl.Series:
    """Return the mask of the `rows` that are in a tunnel and have random inner addresses.

    Each is one unanswered packet between two hosts that had no flow in the previous minute. In UDP
    over GRE, which Mirai sends, one random address suffices, unless the target is an inner host.
    """
    if not set(rows.columns).issuperset(TUNNEL_COLUMNS) or not rows["outer_src_ip"].count():
        return pl.repeat(False, len(rows), eager=True)
    is_gre = pl.col("outer_protocol") == GRE
    is_new_source, is_new_target = pl.col("src_flows_60s") == 0, pl.col("dst_flows_60s") == 0
    # The first probe of a scan in an overlay network also has two new hosts.
    has_random_pair = (
        is_new_source & is_new_target & (is_gre | (pl.col("outer_dst_failed_flows_60s") > 0))
    )
    has_no_inner_target = is_new_target | (pl.col("dst_ip") == pl.col("outer_dst_ip"))
    is_flood = pl.all_horizontal(
        pl.col("outer_src_ip").is_not_null(),
        pl.col("protocol") != ARP,
        pl.col("fwd_packets") + pl.col("bwd_packets") == 1,
        has_random_pair | (is_gre & (pl.col("protocol") == UDP) & has_no_inner_target),
    )
    return rows.select(is_flood.fill_null(False)).to_series()
