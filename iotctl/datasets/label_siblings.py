"""Label columns that complement each other, such as class names beside a 0/1 attack flag."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from iotctl.datasets import values
from iotctl.datasets.column_names import SOURCE_PREFIX, find_fallback_column
from iotctl.datasets.names import is_benign_name, normalize_name
from iotctl.datasets.profiles import Profile

MAX_DISTINCT_VALUES = 1000
# The fraction of rows whose flag may contradict the other rows of their class.
MAX_CONFLICT_RATE = 0.01
# The same among the rows of each flag value, because the rarer one may be under 1% of all rows.
MAX_CONFLICT_RATE_PER_FLAG = 0.25

_LABEL_NAME = re.compile(
    r"(?!.*(flow|mpls|dns|ipv6|count|bytes|attacker|score|time|start|port|ip$))"
    r".*(label|attack|malicious|anomal|intrusion|threat|malware).*"
)
# Any other word in a flag's name may restrict it to some attacks, as in `attack_dos`.
_FLAG_NAME = re.compile(
    r"(is|has|or|not|bin|binary|true|gt|ground|truth|label|class|type|cat|category|target|traffic"
    r"|attack|malicious|anomaly|anomalous|intrusion|threat|malware|benign|normal|verdict|outcome"
    r"|y|flag|code|id|num|numeric|enc|encoded|detected|indicator|\d)+"
)
# A column with such a name may be a feature.
_POSSIBLE_LABEL_NAME = re.compile(
    r"(traffic|sub|is|binary|multi)?(type|cat|category|class|target|traffic|benign|normal)"
    r"(name|id|\d)?|family|scenario|verdict|outcome|groundtruth|y"
)
_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


@dataclass(frozen=True)
class LabelSiblings:
    """A column of classes, and the flag that says which of them are attacks.

    Attributes:
        label_column: The column of classes.
        flag_column: The column of 0 and 1.
        benign_flag: The value of `flag_column` in benign rows.
        benign_classes: The classes of those rows; `benign` if they have none.
    """

    label_column: str
    flag_column: str
    benign_flag: bool
    benign_classes: Sequence[str]


def fill_labels(
    labels: pl.Series,
    columns: Mapping[str, pl.Series],
    profile: Profile,
    siblings: LabelSiblings | None,
) -> pl.Series:
    """Replace the nulls in `labels` as `profile` or `siblings` say, from the other `columns`."""
    if not labels.has_nulls():
        return labels
    if fallback := find_fallback_column(columns, profile):
        return labels.fill_null(values.normalize_labels(columns[fallback], profile.missing))
    if not siblings:
        return labels.fill_null(profile.blank_label) if profile.blank_label else labels
    classes = {
        text: siblings.benign_classes[0] if flag == siblings.benign_flag else "attack"
        for text, flag in _FLAGS.items()
    }
    flags = values.normalize_labels(columns[siblings.flag_column]).str.to_lowercase()
    return labels.fill_null(flags.replace_strict(classes, default=None, return_dtype=pl.String))


def find_label_siblings(
    names: Collection[str],
    read_columns: Callable[[list[str]], Iterable[pl.DataFrame]],
    profile: Profile,
    label: str | None,
    is_label_fixed: bool = False,
) -> LabelSiblings | None:
    """Return a column of classes and a flag that it determines, or None.

    Args:
        names: The table's columns.
        read_columns: Yields all rows of the given columns.
        profile: The table's data set. One that names several label columns needs no detection.
        label: The column that would otherwise hold the labels; it is one of the two.
        is_label_fixed: Whether `label` must be the column of classes.
    """
    keys = {name: normalize_name(name.removeprefix(SOURCE_PREFIX)) for name in names}
    # `certain` columns are labels by their names; `possible` ones may also be features.
    certain = [name for name in names if name == label or _LABEL_NAME.fullmatch(keys[name])]
    possible = [name for name in names if _POSSIBLE_LABEL_NAME.fullmatch(keys[name])]
    columns = list(dict.fromkeys([*certain, *possible]))
    pairs = [
        (name, flag)
        for name in columns
        for flag in columns
        if name != flag and label in ((name,) if is_label_fixed else (name, flag, None))
        if flag == label or _FLAG_NAME.fullmatch(keys[flag])
    ]
    if not pairs or len(profile.labels) > 1:
        return None
    counts = {pair: pl.DataFrame() for pair in pairs}
    for frame in read_columns(columns):
        texts = {c.name: values.normalize_labels(c) for c in frame if not c.dtype.is_nested()}
        flags = {name: _parse_flags(text) for name, text in texts.items()}
        counts = {
            (name, flag): total
            for (name, flag), previous in counts.items()
            if name in texts and flags.get(flag) is not None
            if len(total := _add_counts(previous, texts[name], flags[flag])) < MAX_DISTINCT_VALUES
        }
        if not counts:
            break
    for (name, flag), total in counts.items():
        if total.is_empty() or not (name in certain or total["flag"].n_unique() > 1):
            continue
        has_names = total["class"].cast(pl.Float64, strict=False).count() < total["class"].count()
        is_class_column = _parse_flags(total["class"]) is None and (has_names or name == label)
        if is_class_column and (siblings := _build_siblings(name, flag, total)):
            return siblings
    return None


def _parse_flags(text: pl.Series) -> pl.Series | None:
    """Return `text` as booleans, or None if it has a value that is not a flag."""
    flags = text.str.to_lowercase().replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
    return flags if flags.count() == text.count() else None


def _add_counts(counts: pl.DataFrame, classes: pl.Series, flags: pl.Series | None) -> pl.DataFrame:
    """Return `counts` plus the number of rows with each combination of `classes` and `flags`."""
    rows = pl.DataFrame({"class": classes, "flag": flags}).drop_nulls("flag")
    rows = rows.with_columns(count=pl.lit(1, pl.Int64))
    return pl.concat([counts, rows], how="diagonal").group_by("class", "flag").sum()


def _build_siblings(label: str, flag: str, counts: pl.DataFrame) -> LabelSiblings | None:
    """Pair the columns `label` and `flag`, if `counts` show that the class determines the flag."""
    counts = counts.drop_nulls("class").sort("count", "class", "flag", descending=True)
    majority = counts.unique("class", keep="first", maintain_order=True)
    checks = [(pl.lit(True), MAX_CONFLICT_RATE)]
    checks += [(pl.col("flag") == value, MAX_CONFLICT_RATE_PER_FLAG) for value in (False, True)]
    for predicate, max_rate in checks:
        consistent_count, row_count = (
            f.filter(predicate)["count"].sum() for f in (majority, counts)
        )
        if consistent_count < (1 - max_rate) * float(row_count):
            return None
    flag_by_class = dict(majority.select("class", "flag").iter_rows())
    # 0 is benign, unless a class's name or the flag's name says otherwise.
    default = bool(re.fullmatch("(is)?(benign|normal)", normalize_name(flag)))
    benign_flag = next((v for name, v in flag_by_class.items() if is_benign_name(name)), default)
    benign = [name for name, value in flag_by_class.items() if value == benign_flag]
    return LabelSiblings(label, flag, benign_flag, benign or ["benign"])
