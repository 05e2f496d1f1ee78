"""Profiles of published data sets, which profiles.toml defines, and their detection."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, product
from pathlib import Path
from typing import Any

from iotctl.capture.columns import FROM_CICFLOWMETER
from iotctl.datasets.names import is_benign_name, normalize_name
from iotctl.errors import IotctlError, UsageError, format_list

# A profile matches a header if it knows this many of the columns, and at least half of them.
MIN_KNOWN_COLUMNS = 6
# Unless the profile has a signature, this many of those must not be `_COMMON_NAME`s.
MIN_DISTINCTIVE_COLUMNS = 2
_COMMON_NAME = re.compile(
    r"(src|source|dst|destination|s|d|tot|total|flow)?"
    r"(ip|addr|port|mac|bytes|pkts|packets|rate|duration|dur|id|ttl)"
    r"|ts|time|timestamp|date|proto|protocol|protocoltype|service|state|flags?|count|min|max|sum"
    r"|mean|avg|std|variance|tcp|udp|icmp|arp|dns|https?|label|type|class|category|attack|target"
)
# Classes that the users of any data set may have introduced.
_GENERIC_CLASS = re.compile(r"attack|anomaly|malicious|\d+")
FREE_TEXT = "free text"
_CICFLOWMETER_CONTEXT = ("Src IP", "Src Port", "Dst IP", "Dst Port", "Protocol", "Timestamp")


@dataclass(frozen=True)
class Profile:
    """The known properties of one data set. The top of profiles.toml documents the fields.

    `root_name` is the name of the root profile that this one inherits from.
    """

    name: str | None = None
    title: str = ""
    root_name: str | None = None
    release_of: str | None = None
    columns: Sequence[str] = ()
    others: Sequence[str] = ()
    column_pattern: str | None = None
    signature: Sequence[str] = ()
    shape: str | None = None
    generic: str | None = None
    labels: Sequence[str] = ()
    flags: Sequence[str] = ()
    fallback: str | None = None
    blank_label: str | None = None
    benign: Sequence[str] = ()
    edits: Sequence[Sequence[str]] = ()
    byte_edits: Sequence[Sequence[str]] = ()
    missing: Sequence[str] = ()
    dates: str | None = None
    time: str | None = None
    date_and_time: Sequence[str] = ()
    coalesce: Sequence[str] = ()
    zero_filled: Sequence[str] = ()
    optional: Sequence[str] = ()
    letter_booleans: Sequence[str] = ()
    false_if_absent: Sequence[str] = ()
    hexadecimal: Sequence[str] = ()
    equivalents: Mapping[str, str] = field(default_factory=dict)
    rename: Mapping[str, Sequence[str]] = field(default_factory=dict)
    context: Mapping[str, Sequence[str]] = field(default_factory=dict)
    groups: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)

    @property
    def is_cicflowmeter(self) -> bool:
        """Whether CICFlowMeter produced this data set's features."""
        return self.root_name == "cicflowmeter"

    @property
    def header(self) -> list[str]:
        """The column names of a file without a header."""
        if not self.is_cicflowmeter:
            return list(self.columns)
        return ["Flow ID", *dict.fromkeys([*_CICFLOWMETER_CONTEXT, *FROM_CICFLOWMETER]), "Label"]

    @cached_property
    def canonical_names(self) -> dict[str, str]:
        """The table's name for each known column, keyed by its normalized aliases."""
        names = {normalize_name(name): name for name in (*self.columns, *self.others, *self.labels)}
        if self.is_cicflowmeter:
            names |= {
                normalize_name(alias): canonical for alias, canonical in FROM_CICFLOWMETER.items()
            }
        return names | {
            normalize_name(old): new for new, olds in self.rename.items() for old in olds
        }

    @cached_property
    def context_reasons(self) -> dict[str, str]:
        """The reason why each context column is not a feature."""
        return {name: reason for reason, names in self.context.items() for name in names}

    def matches_header(self, header: Sequence[str]) -> bool:
        """Return whether `header` identifies this profile."""
        keys = {normalize_name(name) for name in header}
        if self.column_pattern:
            match_count = sum(bool(re.match(self.column_pattern, name)) for name in header)
            return match_count >= max(MIN_DISTINCTIVE_COLUMNS, len(keys) / 2)
        known_keys = keys & self.canonical_names.keys()
        if len(known_keys) < max(MIN_KNOWN_COLUMNS, len(keys) / 2):
            return False
        if self.signature:
            return not keys.isdisjoint(map(normalize_name, self.signature))
        return sum(not _COMMON_NAME.fullmatch(key) for key in known_keys) >= MIN_DISTINCTIVE_COLUMNS

    def select_dataset_name(self, classes: Sequence[str]) -> str | None:
        """Return this profile's name, or that of `generic` if `classes` are not of its data set."""
        if not self.generic:
            return self.name
        groups = [
            _find_group(name, self.groups["category"])
            for name in classes
            if not (is_benign_name(name) or _GENERIC_CLASS.fullmatch(name.casefold()))
        ]
        if classes and groups.count(None) <= len(groups) / 2:
            return self.name
        return None if self.generic == "none" else self.generic

    def matches_row(self, row: Sequence[str]) -> bool:
        """Return whether `row`, from a file without a header, matches the pattern `shape`."""
        text = ",".join(value.replace(",", ".") for value in row)
        return bool(self.shape and re.match(self.shape, text, re.IGNORECASE))


UNKNOWN_PROFILE = Profile()


@cache
def load_profiles() -> dict[str, Profile]:
    """Read profiles.toml, and return the profiles by name."""
    entries: dict[str, dict[str, Any]] = {}
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    for name, entry in tomllib.loads(text).items():
        for names in {"columns", "others", "optional"} & set(entry):
            entry[names] = [*chain(*map(_expand_braces, re.split(r",\s*", entry[names])))]
        entries[name] = {"root_name": name, **entries.get(entry.pop("like", ""), {}), **entry}
    return {name: Profile(name, **entry) for name, entry in entries.items()}


@cache
def get_equivalent_names() -> dict[str, str]:
    """Return another data set's name for each column that has one, in both directions."""
    pairs = [pair for profile in load_profiles().values() for pair in profile.equivalents.items()]
    return dict(pairs) | {second: first for first, second in pairs}


def _expand_braces(pattern: str) -> list[str]:
    """Return the names that `pattern` stands for: `a{1|2}` gives `a1` and `a2`."""
    choices = [part.split("|") for part in re.split("[{}]", pattern)]
    return ["".join(parts) for parts in product(*choices)]


def find_candidate_profiles(dataset: str | None) -> list[Profile]:
    """Return the profiles that the `--dataset` value `dataset` selects, in all releases."""
    if dataset is None:
        return list(load_profiles().values())
    if (key := normalize_name(dataset)) == "none":
        return []
    if matches := [
        profile
        for name, profile in load_profiles().items()
        if key in (normalize_name(name), normalize_name(profile.release_of or name))
    ]:
        return matches
    raise UsageError(
        f"--dataset {dataset} is not known; use {format_list([*load_profiles(), 'none'], 50)}"
    )


def detect_profile(
    header: Sequence[str] | None, row: Sequence[str], dataset: str | None
) -> Profile:
    """Return the matching profile that knows the most names in `header`, or `UNKNOWN_PROFILE`.

    Without a header, the first data `row` is matched. An explicit `dataset` restricts the
    candidates and always selects one of them.
    """
    keys = {normalize_name(name) for name in header or ()}

    def matches_shape(profile: Profile) -> bool:
        return profile.matches_row(row) or profile.matches_row(row[1:])

    def score_profile(profile: Profile) -> tuple[int, ...]:
        own_keys = {normalize_name(name) for name in profile.columns}
        exact = set(profile.columns) & set(header or ())
        return (
            len(keys & set(profile.canonical_names)),
            len(keys & own_keys),
            len(exact),
            matches_shape(profile),
        )

    matches = [
        profile
        for profile in find_candidate_profiles(dataset)
        if dataset or (profile.matches_header(header) if header else matches_shape(profile))
    ]
    return max(matches, key=score_profile, default=UNKNOWN_PROFILE)


def get_benign_classes(
    profile: Profile, label: str | None, classes: Sequence[str], detected: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return the benign classes of `profile` when `label` is the label column.

    Each name is replaced by its variant in `classes`, if there is one. Any of `classes` whose name
    says that it is benign is included. Classes `detected` from a 0/1 flag replace the profile's.
    """
    if detected:
        return tuple(detected)
    label_key = normalize_name(label or "").removeprefix("source")
    flag_classes = ["0"] if label_key in map(normalize_name, profile.flags) else []
    if classes and not flag_classes and all(map(str.isdecimal, classes)):
        return ()  # the classes were encoded as numbers with an unknown mapping
    class_by_key = {normalize_name(name): name for name in classes}
    known = [class_by_key.get(normalize_name(name), name) for name in profile.benign]
    return tuple(dict.fromkeys([*flag_classes, *known, *filter(is_benign_name, classes)]))


def get_class_groups(name: str, classes: Sequence[str], dataset: str | None) -> dict[str, str]:
    """Map each of `classes` to its group in the grouping `name`, or to "" if it is dropped.

    The grouping belongs to the profile `dataset`, unless `name` has the form `DATASET:GROUPING`.
    """
    named_dataset, _, name = name.rpartition(":")
    profiles = find_candidate_profiles(named_dataset or dataset)
    groupings = [
        profile.groups[name.lower()] for profile in profiles if name.lower() in profile.groups
    ]
    if not groupings:
        known = dict.fromkeys(group for profile in profiles for group in profile.groups)
        advice = f"use {format_list(known)} or" if known else "this data set has none; use"
        raise IotctlError(f"there is no grouping {name}; {advice} --map FILE")
    mappings = [{old: _find_group(old, groups) for old in classes} for groups in groupings]
    best = min(mappings, key=lambda mapping: list(mapping.values()).count(None))
    if unmapped_classes := [old for old, new in best.items() if new is None]:
        raise IotctlError(
            f"the grouping {name} has no group for {format_list(unmapped_classes)}; "
            "use --map FILE or --drop CLASS"
        )
    return {old: new or "" for old, new in best.items()}


def _find_group(name: str, groups: Mapping[str, Sequence[str]]) -> str | None:
    """Return the first of `groups` that has a glob pattern matching the class `name`, or None."""
    for group, patterns in groups.items():
        if any(
            re.fullmatch(".*".join(map(normalize_name, pattern.split("*"))), normalize_name(name))
            for pattern in patterns
        ):
            return group
    return None
