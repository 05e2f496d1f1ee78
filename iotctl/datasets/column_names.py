"""The mapping from the column names in input files to the column names in the table."""

import re
from collections.abc import Collection, Sequence

from iotctl.datasets.names import normalize_name
from iotctl.datasets.profiles import Profile
from iotctl.table.roles import CAPTURE, LABEL, RESERVED, TIMESTAMP

SOURCE_PREFIX = "source_"
INDEX = "index"
GENERATED_NAME = re.compile(r"index|column_\d+")
# The normalized names of time columns, in order of preference.
TIME_NAMES = (
    *("timestamp", "ts", "stime", "frametime", "frametimeepoch", "starttime", "flowstart"),
    *("flowstartmilliseconds", "firstseen", "datetime", "time", "date"),
)
_SOURCE, _DESTINATION = "(src|source|scr|orig)", "(dst|dest|des|destination|resp)"
_ADDRESS = "(ip|addr|address|ipaddr|ipaddress|ipv[46]address)"
_ENDPOINT_PATTERNS = {
    "src_ip": rf"{_SOURCE}{_ADDRESS}|saddr|idorigh|ip(v6)?src(host)?|ipv4srcaddr",
    "dst_ip": rf"{_DESTINATION}{_ADDRESS}|daddr|idresph|ip(v6)?dst(host)?|ipv4dstaddr",
    "src_port": rf"(l4|tcp|udp)?{_SOURCE}(transport)?port|sport|idorigp|po?rtsrc",
    "dst_port": rf"(l4|tcp|udp)?{_DESTINATION}(transport)?port|ds?port|idrespp|po?rtdst",
    "src_mac": r"(src|source)mac|ethsrc|origl2addr",
    "dst_mac": r"(dst|dest|destination)mac|ethdst|respl2addr",
}
_PREFIXED_NAMES = {normalize_name(name): name for name in (*RESERVED, TIMESTAMP)}


def get_canonical_name(column_name: str, profile: Profile, column_index: int = 0) -> str:
    """Return the table's name for `column_name`, using the aliases in `profile`.

    A reserved name gets the prefix `source_` until its values are validated. An unnamed column is
    named after its `column_index`.
    """
    column_name = column_name.strip()
    if not column_name or re.fullmatch(r"Unnamed: \d+|__index_level_\d+__", column_name):
        return f"column_{column_index + 1}" if column_index and column_name[:1] != "_" else INDEX
    name = profile.canonical_names.get(normalize_name(column_name), column_name)
    key = normalize_name(name)
    if key in _PREFIXED_NAMES:
        return SOURCE_PREFIX + _PREFIXED_NAMES[key]
    if key == CAPTURE:
        return CAPTURE
    if name.startswith("^") and name.endswith("$"):
        return name.lstrip("^")  # polars would interpret the name as a regular expression
    for endpoint_name, pattern in _ENDPOINT_PATTERNS.items():
        if re.fullmatch(pattern, key):
            return endpoint_name
    return name


def assign_column_names(
    header: Sequence[str],
    profile: Profile,
    existing_names: Collection[str],
    fixed_names: Collection[str] = (),
) -> list[str]:
    """Return a unique canonical name for each entry of `header`, using the aliases in `profile`.

    A name that differs only in case or punctuation from one of `existing_names`, which come from
    earlier files, is replaced by it. Repeated names get the suffixes `_2`, `_3` and so on.
    `fixed_names`, which a stored model reads, are never replaced by an alias.
    """
    existing_by_key = {
        key: name for name in reversed(list(existing_names)) if (key := normalize_name(name))
    }
    canonical = [
        name if name in fixed_names else get_canonical_name(name, profile, index)
        for index, name in enumerate(header)
    ]
    preferred = [
        name
        if name in existing_names or existing_by_key.get(normalize_name(name)) in canonical
        else existing_by_key.get(normalize_name(name), name)
        for name in canonical
    ]
    # If several columns map to one name, the column that already has that exact name keeps it.
    indices_by_priority = sorted(
        range(len(header)),
        key=lambda index: header[index].strip() != preferred[index].removeprefix(SOURCE_PREFIX),
    )
    index_by_name: dict[str, int] = {}
    preferred_names = set(preferred)
    for index in indices_by_priority:
        name, suffix = preferred[index], 1
        while name in index_by_name or (suffix > 1 and name in preferred_names):
            suffix += 1
            name = f"{preferred[index]}_{suffix}"
        index_by_name[name] = index
    return sorted(index_by_name, key=index_by_name.__getitem__)


def find_label_column(names: Collection[str], profile: Profile) -> str | None:
    """Return the label column among the canonical `names`, or None.

    The order of preference is the first label column of `profile`, `label`, and then its other
    label columns. `label` precedes those because `import` renames the first one to `label`.
    """
    preferred = (*profile.labels[:1], LABEL, *profile.labels)
    candidates = [get_canonical_name(name, profile) for name in preferred]
    return next((name for name in candidates if name in names), None)


def find_fallback_column(names: Collection[str], profile: Profile) -> str | None:
    """Return the column among `names` that `profile` uses where a label is null, or None."""
    name = get_canonical_name(profile.fallback, profile) if profile.fallback else None
    return name if name in names else None


def find_time_column(names: Collection[str], profile: Profile) -> str | None:
    """Return the column among `names` that `profile` prefers, else the first in `TIME_NAMES`."""
    if profile.time in names:
        return profile.time
    name_by_key = {
        normalize_name(name.removeprefix(SOURCE_PREFIX)): name for name in reversed(list(names))
    }
    return next((name_by_key[key] for key in TIME_NAMES if key in name_by_key), None)
