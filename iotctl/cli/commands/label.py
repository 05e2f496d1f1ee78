"""The `label` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from iotctl.api.datasets import label_rows
from iotctl.cli import console
from iotctl.cli.options import StageOptions

if TYPE_CHECKING:
    from iotctl.table.recipe import Recipe

MAX_PRINTED_RULES = 50


def _list_grouping_names() -> list[str]:
    """Return the completions of `--group`."""
    from iotctl.datasets.profiles import load_profiles

    return sorted({name for profile in load_profiles().values() for name in profile.groups})


@dataclass(frozen=True)
class LabelFlags:
    """The options of `label_rows`."""

    rules: Annotated[
        Path | None,
        Option("--rules", metavar="FILE", help="Label by a CSV of rules."),
    ] = None
    name: Annotated[str | None, Option("--as", metavar="NAME", help="Label every row NAME.")] = None
    map: Annotated[
        Path | None,
        Option("--map", metavar="FILE", help="Rename classes by a CSV with columns from and to."),
    ] = None
    group: Annotated[
        str | None,
        Option(
            "--group",
            metavar="NAME",
            help="Use a data set's grouping, such as category.",
            autocompletion=_list_grouping_names,
        ),
    ] = None
    drop: Annotated[
        list[str] | None,
        Option("--drop", metavar="CLASS", help="Remove the rows of this class. Repeatable."),
    ] = None
    benign: Annotated[
        list[str] | None,
        Option("--benign", metavar="CLASS", help="Name a benign class. Repeatable."),
    ] = None
    binary: Annotated[bool, Option("--binary", help="Reduce to benign and attack.")] = False
    allow_unmatched: Annotated[
        bool, Option("--allow-unmatched", help="Accept rules in which a class gets no row.")
    ] = False
    encoding: Annotated[
        str | None,
        Option("--encoding", metavar="NAME", help="The encoding of FILE. Default: UTF-8."),
    ] = None


def run_command(stage: StageOptions, flags: LabelFlags) -> None:
    """Set each row's class, or remap the classes.

    A rule file is a CSV with the column label and any of capture, src_ip, dst_ip, src_port,
    dst_port, protocol, start, end, src_mac, dst_mac, outer_src_ip, outer_dst_ip and direction. An
    empty field matches anything, a rule matches a flow in either direction, and the first match
    wins. Other rows keep their label, or are benign if they have none.

    \b
    iotctl extract examples/demo/train.pcap.zst |
      iotctl label --rules examples/demo/rules.csv -o labelled.parquet
    """
    table = label_rows(
        stage.paths,
        rules=flags.rules,
        name=flags.name,
        map=flags.map,
        group=flags.group,
        drop=flags.drop,
        benign=flags.benign,
        binary=flags.binary,
        allow_unmatched=flags.allow_unmatched,
        encoding=flags.encoding,
    )
    stage.write(table)
    _print_summary(table.recipe)


def _print_summary(recipe: Recipe) -> None:
    """Print the row counts of the rules and classes in the last label step of `recipe`."""
    from iotctl.datasets.summary import describe_classes
    from iotctl.table.steps.datasets import LABEL_STEP

    params = recipe.get_last_step(LABEL_STEP).params
    if rules := params.get("rules"):
        lines = [
            f"{rule['rows']:>12,}  line {rule['line']}: {rule['label']}"
            for rule in rules[:MAX_PRINTED_RULES]
        ]
        if other_counts := [rule["rows"] for rule in rules[MAX_PRINTED_RULES:]]:
            lines.append(f"{sum(other_counts):>12,}  {len(other_counts):,} more rules")
        if kept_count := params.get("kept", 0):
            lines.append(f"{kept_count:>12,}  no rule: label unchanged")
        lines.append(f"{params['unmatched'] - kept_count:>12,}  no rule: benign")
        console.log_info("\n".join(["rows for each rule", *lines]))
    for name, row_count in params["dropped"].items():
        console.log_info(f"dropped {row_count:,} rows of {name}")
    if params["unlabelled"]:
        console.log_info(f"{params['unlabelled']:,} rows have no label")
    console.log_info(describe_classes(params["classes"], recipe))
