"""The classes and the split that the paths of a data set's files encode."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

from iotctl.datasets.names import is_benign_name
from iotctl.io.compression import COMPRESSION_SUFFIXES
from iotctl.table.roles import TEST, TRAIN, VALID

_SEPARATORS = " ._-"
_EXTENSIONS = (
    r"pcapng|pcap|cap|csv|tsv|txt|tab|arff|parquet|log|labell?ed|data?|zip|(nd)?jsonl?|binetflow"
    r"|snappy"
)
# Extensions, and what flow meters add to a capture's name.
_SUFFIXES = re.compile(
    rf"(\.({_EXTENSIONS})|{'|'.join(map(re.escape, COMPRESSION_SUFFIXES))}"
    r"|[._-](flows?|features|labell?ed|iscx|TrafficForML_CICFlowMeter|zeek|argus|nfstream|tshark)"
    r"|(^|[._-])(conn|eve))+$",
    re.IGNORECASE,
)
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|(?P<valid>val(?:id|idation)?))"
    r"(?:[ _-]?set)?\d*(?![a-z])",
    re.IGNORECASE,
)
# As in `scan2`, `scan-part-2`, `scan (2)`, `scan_20240325T101600Z`, `2.scan`, and Spark's parts.
_PART_NUMBER = re.compile(
    r"[ .:_-]*((?<![a-z])(part|chunk)[ ._-]?)?(\d+|\(\d+\)|\d{2,}(?-i:[TZ]))$|^\d+[ ._-]+"
    r"|^part-\d+-[0-9a-f]{8}-[0-9a-f-]+$",
    re.IGNORECASE,
)
_NAME_WITH_NUMBER = re.compile(
    r"(?<![a-z])((ip|icmp|dhcp|snmp)?v\d|c2|s7|x11|http[23]|pop3|dnp3|iec-?104|cve[-_\d]+"
    r"|(class|label|type)[ _-]?\d+)$",
    re.IGNORECASE,
)
_GENERIC_NAME = re.compile(r"(csv|pcap|flow|log|file|data|dataset|part|bro|zeek|)s?", re.IGNORECASE)


def assign_classes(file_names: Sequence[str], known_classes: Collection[str] = ()) -> list[str]:
    """Return the class of each of `file_names`.

    A class is `DIRECTORY/NAME` if the directory has an attack whose name also occurs in a
    directory of another name, or if that is one of the `known_classes` of an earlier import.
    """
    pairs = [_find_directory_and_name(file_name) for file_name in file_names]
    directories_by_name: dict[str, set[str]] = {}
    for directory, name in pairs:
        if not is_benign_name(name):
            directories_by_name.setdefault(name.casefold(), set()).add(directory.casefold())
    kept_directories = set[str]().union(*(d for d in directories_by_name.values() if len(d) > 1))

    def select_class(file_name: str, relative_path: PurePath, directory: str, name: str) -> str:
        if is_benign_name(name):
            return name
        # A directory that contains all the files names a class only if an earlier import used it.
        ancestors = [*map(_clean_name, relative_path.parent.parts)]
        ancestors += [n for n in _list_names(file_name) if n in known_classes]
        if benign_directory := next(filter(is_benign_name, ancestors), None):
            return benign_directory
        qualified_name = f"{directory}/{name}"
        is_qualified = directory.casefold() in kept_directories or qualified_name in known_classes
        return qualified_name if is_qualified else name

    paths = zip(file_names, _strip_common_directory(file_names), pairs, strict=True)
    return [select_class(file_name, path, *pair) for file_name, path, pair in paths]


def assign_splits(file_names: Sequence[str]) -> list[str] | None:
    """Return the split of each of `file_names`, if each names one and both train and test occur."""
    splits = [_find_split(path) for path in _strip_common_directory(file_names)]
    return splits if {TRAIN, TEST} <= set(splits) <= {TRAIN, VALID, TEST} else None


def _strip_common_directory(file_names: Sequence[str]) -> list[PurePath]:
    """Return each of `file_names` relative to the longest path that they all share."""
    paths = [PurePath(os.path.abspath(name)) for name in file_names]  # noqa: PTH100
    common_directory = os.path.commonpath(paths)
    return [path.relative_to(common_directory) for path in paths]


def _find_split(path: PurePath) -> str:
    """Return the last split that a component of `path` names unambiguously, or an empty string."""
    for part in reversed(path.parts):
        if len(splits := {match.lastgroup for match in _SPLIT_WORD.finditer(part)}) == 1:
            return splits.pop() or ""
    return ""


def _find_directory_and_name(file_name: str) -> tuple[str, str]:
    """Return the last two of `_list_names(file_name)`."""
    *_, directory, name = ["", PurePath(file_name).name, *_list_names(file_name)]
    return directory, name


def _list_names(file_name: str) -> list[str]:
    """Return the components of the absolute `file_name` that are specific after `_clean_name`."""
    parts = PurePath(os.path.abspath(file_name)).parts[1:]  # noqa: PTH100
    return [name for name in map(_clean_name, parts) if not _GENERIC_NAME.fullmatch(name)]


def _clean_name(name: str) -> str:
    """Return the file or directory `name` without suffixes, split names and part numbers."""
    cleaned = _SUFFIXES.sub("", name)
    cleaned = re.sub(r"[ ._-]*\0", "", _SPLIT_WORD.sub("\0", cleaned)).strip(_SEPARATORS)
    if not _NAME_WITH_NUMBER.search(cleaned):
        cleaned = _PART_NUMBER.sub("", cleaned)
    return name if cleaned == name else _clean_name(cleaned)
