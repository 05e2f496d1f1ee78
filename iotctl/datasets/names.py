"""Comparison of names that ignores letter case and punctuation."""

import re
import unicodedata
from collections.abc import Iterable

from iotctl.errors import IotctlError, format_list

_PUNCTUATION = re.compile(r"[\W_]+")
_BENIGN_NAME = re.compile(r"(benign|normal|legitimate)(traffic|data|flows?|final)?")
# Only a leading `normal` counts: a later one may describe an attack, as in `hydra_normal`.
_BENIGN_WORD = re.compile(r"^normal |\b(benign|legitimate)\b")
_NOT_BENIGN_WORD = re.compile(
    r"\b(non?|not|and|vs|with|without|plus|mix\w*|like|d?dos)\b"
    r"|attack|malicious|malware|anomal|flood|scan\b|mimic"
)


def normalize_name(name: str) -> str:
    """Return `name` case-folded and without punctuation: ` Flow Bytes/s` gives `flowbytess`."""
    return _PUNCTUATION.sub("", unicodedata.normalize("NFC", name)).casefold()


def is_benign_name(class_name: str) -> bool:
    """Return whether `class_name` says that its rows are benign, as `Normal_traffic` does."""
    words = _PUNCTUATION.sub(" ", class_name.replace("+", " plus ")).casefold()
    return bool(
        _BENIGN_NAME.fullmatch(normalize_name(class_name))
        or (_BENIGN_WORD.search(words) and not _NOT_BENIGN_WORD.search(words))
    )


def match_names(name: str, known_names: Iterable[str]) -> list[str]:
    """Return the `known_names` that equal `name` under the strictest comparison that matches any.

    The comparisons are: exact, ignoring case and padding, and ignoring punctuation too.
    """
    candidates = list(known_names)
    for normalize in (str, lambda text: text.strip().casefold(), normalize_name):
        if matches := [other for other in candidates if normalize(other) == normalize(name) != ""]:
            return matches
    return []


def resolve_name(name: str, known_names: Iterable[str], flag: str, noun: str) -> list[str]:
    """Return `match_names(name, known_names)`, or raise `IotctlError` if nothing matches.

    The error names the option `flag` and the `noun` (such as "column"), and lists the most similar
    names first.
    """
    from difflib import SequenceMatcher

    candidates = list(known_names)
    if matches := match_names(name, candidates):
        return matches
    key = normalize_name(name)
    candidates.sort(key=lambda other: -SequenceMatcher(None, key, normalize_name(other)).ratio())
    raise IotctlError(
        f"{flag} {name}: there is no such {noun}; there are {format_list(candidates)}"
    )
