"""Property test of the indexed rule matcher against a naive loop over flows and rules."""

from datetime import UTC, datetime
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

import iotctl

# Small domains, so that rules overlap and often match at their boundaries.
ADDRESSES = ["10.0.0.1", "10.0.0.2", "10.0.0.4", "10.0.1.1", "::1", "::a00:1", "2001:db8::1"]
NETWORKS = [*ADDRESSES, "10.0.0.0/30", "10.0.0.0/24", "0.0.0.0/0", "::/0", "::/96"]
PROTOCOLS = {"tcp": 6, "UDP": 17, "6": 6, "1": 1}
PORTS = st.integers(0, 4)
TIMES = st.integers(0, 5).map(lambda second: datetime(2024, 3, 25, 12, 0, second, tzinfo=UTC))
SCHEMA = {
    "timestamp": pl.Datetime("us", "UTC"),
    "capture": pl.String,
    "src_ip": pl.String,
    "dst_ip": pl.String,
    "outer_src_ip": pl.String,
    "outer_dst_ip": pl.String,
    "src_port": pl.Int64,
    "dst_port": pl.Int64,
    "protocol": pl.Int64,
}
FLOWS = st.fixed_dictionaries(
    {
        "timestamp": TIMES | st.none(),
        "capture": st.sampled_from(["a.pcap", "lab/a.pcap", "lab/b.pcap"]),
        "src_ip": st.sampled_from([*ADDRESSES, None]),
        "dst_ip": st.sampled_from([*ADDRESSES, None]),
        "outer_src_ip": st.none() | st.sampled_from(ADDRESSES),
        "outer_dst_ip": st.none() | st.sampled_from(ADDRESSES),
        "src_port": PORTS | st.none(),
        "dst_port": PORTS | st.none(),
        "protocol": st.sampled_from([1, 6, 17]),
    }
)
PORT_RANGES = st.tuples(PORTS, PORTS).map(lambda ports: f"{min(ports)}-{max(ports)}")
CONDITIONS = {
    "capture": st.sampled_from(["a.pcap", "b.*", "*.pcap"]),
    "src_ip": st.sampled_from(NETWORKS),
    "dst_ip": st.sampled_from(NETWORKS),
    "src_port": PORT_RANGES,
    "dst_port": PORT_RANGES,
    "protocol": st.sampled_from(list(PROTOCOLS)),
    "direction": st.sampled_from(["forward", "both"]),
    "start": TIMES.map(datetime.isoformat),
    "end": TIMES.map(datetime.isoformat),
}
RULES = (
    st.lists(st.sampled_from(list(CONDITIONS)), min_size=1, max_size=3, unique=True)
    .flatmap(lambda names: st.fixed_dictionaries({name: CONDITIONS[name] for name in names}))
    .filter(lambda rule: rule.get("start", "") <= rule.get("end", "9999"))
)


def matches_condition(flow, name, condition):
    if name == "direction":
        return True
    value = flow["timestamp" if name in ("start", "end") else name]
    if value is None:
        return False
    match name:
        case "capture":
            return fnmatchcase(value.split("/")[-1], condition)
        case "src_ip" | "dst_ip":
            return ip_address(value) in ip_network(condition)
        case "src_port" | "dst_port":
            minimum, maximum = map(int, condition.split("-"))
            return minimum <= value <= maximum
        case "protocol":
            return value == PROTOCOLS[condition]
        case "start":
            return value >= datetime.fromisoformat(condition)
        case "end":
            return value <= datetime.fromisoformat(condition)


def reverse_flow(flow):
    return flow | {
        f"{side}_{field}": flow[f"{other_side}_{field}"]
        for side, other_side in (("src", "dst"), ("dst", "src"))
        for field in ("ip", "port")
    }


def find_expected_label(flow, rules):
    layers = [flow, flow | {"src_ip": flow["outer_src_ip"], "dst_ip": flow["outer_dst_ip"]}]
    for index, rule in enumerate(rules):
        reversed_layers = [] if rule.get("direction") == "forward" else map(reverse_flow, layers)
        for candidate in (*layers, *reversed_layers):
            if all(matches_condition(candidate, *condition) for condition in rule.items()):
                return f"class{index}"
    return "benign"


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(FLOWS, min_size=8, max_size=20), st.lists(RULES, min_size=1, max_size=8))
def test_rules_agree_with_a_naive_matcher(tmp_path_factory, flows, rules):
    path = tmp_path_factory.getbasetemp() / "property-rules.csv"
    rows = [{"label": f"class{index}", **rule} for index, rule in enumerate(rules)]
    pl.DataFrame(rows, dict.fromkeys(["label", *CONDITIONS], pl.String)).write_csv(path)
    table = iotctl.label_rows(pl.DataFrame(flows, SCHEMA), rules=path, allow_unmatched=True)
    labels = table.to_polars()["label"]
    assert labels.to_list() == [find_expected_label(flow, rules) for flow in flows]
