import polars as pl
import pytest


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("protocol", [6, 17, None, 6]),
        ("Protocol Type", [6.0, 6.11, float("nan"), 6.0]),
        ("proto", ["tcp", "udp", None, " TCP"]),
        ("protocol_type", ["6", "icmp", "", "tcp"]),
    ],
)
def test_numbers_and_names_are_understood(pipe, name, values):
    result = pipe("filter-tcp", pl.DataFrame({name: values, "label": ["a", "udp-flood", "a", "b"]}))
    assert result.frame["row_id"].to_list() == [0, 3]
    assert result.recipe["steps"][-1]["inputs"] == [name]
    assert "kept 2 of 4 rows; no rows are left of udp-flood" in result.stderr


def test_another_column_can_be_named(pipe):
    source = pl.DataFrame({"l4": ["udp", "tcp"]})
    assert "--column" in pipe("filter-tcp", source, code=1).stderr
    assert pipe("filter-tcp --column l4", source).frame["l4"].to_list() == ["tcp"]


def test_no_tcp_at_all_is_an_error_that_shows_the_values(pipe):
    assert "holds 17, 1" in pipe("filter-tcp", pl.DataFrame({"protocol": [17, 1]}), code=1).stderr
