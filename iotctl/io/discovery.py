"""Expand the paths that a user names into the list of input files, each input once."""

import io
import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from iotctl.io.compression import (
    COMPRESSION_SUFFIXES,
    CorruptInputError,
    TruncatedInputError,
    open_decompressed,
)
from iotctl.io.streams import COPY_BYTES, STDIN, is_regular_file

_HIDDEN_NAME = re.compile(r"(^|/)(\.(?!\.?(/|$))|__MACOSX|_SUCCESS$)")
_NUMBER = re.compile(r"\d+")


class DiscoveredFile(NamedTuple):
    """An input. `is_explicit` is true if the user named it, and false if a search found it."""

    path: Path
    is_explicit: bool


def is_hidden(name: str) -> bool:
    """Return whether the file or archive member `name` is hidden, or is an archiver's metadata.

    Many tools write under a hidden name and rename the file when it is complete.
    """
    return bool(_HIDDEN_NAME.search(name))


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts the numbers in `name` by value: `part2` before `part10`."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), name)


def find_files(
    paths: Iterable[Path],
    *,
    is_leaf: Callable[[Path], bool] = lambda directory: False,
    sort_key: Callable[[str], Any] = get_natural_sort_key,
    on_error: Callable[[OSError], None] | None = None,
    compare_compressed: bool = True,
) -> list[DiscoveredFile]:
    """Return the inputs at `paths` in the given order, with each directory searched recursively.

    The search follows symbolic links, except those to a directory that contains the link. It skips
    hidden and special files. A file that has several names is listed once, under a name that is
    not a link if the same search finds one.

    Args:
        paths: Files, directories, pipes or `STDIN`.
        is_leaf: Whether a directory is one input, to be listed instead of searched.
        sort_key: The order of the names in a directory.
        on_error: Receives the error of each unreadable path, which is then skipped. By default
            the error is raised.
        compare_compressed: Also list only one of `NAME` and `NAME.gz` (or another compression
            suffix) if their content is the same. This reads both files.
    """
    search = _Search(is_leaf, sort_key, on_error)
    for index, path in enumerate(paths):
        search.add_root(path, index)
    files = [file for _, file in sorted(search.files.values())]
    return _drop_compressed_copies(files) if compare_compressed else files


# An entry's index at each level of the search. Sorting by it gives depth-first order.
type _Position = tuple[int, ...]


class _Search:
    """The state of one `find_files` call. Files and directories are keyed by device and inode."""

    def __init__(
        self,
        is_leaf: Callable[[Path], bool],
        sort_key: Callable[[str], Any],
        on_error: Callable[[OSError], None] | None,
    ) -> None:
        """Store the options of `find_files`."""
        self._is_leaf, self._sort_key, self._on_error = is_leaf, sort_key, on_error
        self._searched_directories: set[tuple[int, int]] = set()
        self.files: dict[tuple[int, int] | None, tuple[_Position, DiscoveredFile]] = {}

    def add_root(self, root: Path, index: int) -> None:
        """Add the inputs at `root`, which is the argument number `index`."""
        if root == STDIN:
            self.files.setdefault(None, ((index,), DiscoveredFile(root, True)))
            return
        pending: deque[tuple[Path, _Position]] = deque([(root, (index,))])
        while pending:
            path, position = pending.pop()
            try:
                entries = self._visit_path(path, position)
            except OSError as error:
                if self._on_error is None:
                    raise
                self._on_error(error)
                continue
            children = [(path / e.name, (*position, i)) for i, e in enumerate(entries)]
            is_link = [entry.is_symlink() for entry in entries]
            # Links are visited last, so that a file is listed under its own name.
            pending.extendleft(c for c, link in zip(children, is_link, strict=True) if link)
            pending.extend([c for c, link in zip(children, is_link, strict=True) if not link][::-1])

    def _visit_path(self, path: Path, position: _Position) -> list[os.DirEntry[str]]:
        """Record `path` at `position` if it is an input; else return its entries to visit."""
        is_explicit = len(position) == 1
        try:
            status = path.stat()
        except FileNotFoundError:
            if is_explicit:
                raise
            return []  # deleted since its directory was listed
        identity = status.st_dev, status.st_ino
        if not stat.S_ISDIR(status.st_mode) or self._is_leaf(path):
            position, file = self.files.get(identity, (position, DiscoveredFile(path, False)))
            self.files[identity] = (
                position,
                file._replace(is_explicit=True) if is_explicit else file,
            )
            return []
        if identity in self._searched_directories:
            return []
        self._searched_directories.add(identity)
        with os.scandir(path) as entries:
            return sorted(
                filter(_is_searchable, entries), key=lambda e: (self._sort_key(e.name), e.name)
            )


def _is_searchable(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a visible file or directory, and not a link to its own ancestor."""
    if is_hidden(entry.name):
        return False
    if not entry.is_symlink():
        return entry.is_file() or entry.is_dir()
    link = Path(entry.path)
    if link.is_dir():
        return not link.parent.resolve().is_relative_to(link.resolve())
    return link.is_file()


def _drop_compressed_copies(files: list[DiscoveredFile]) -> list[DiscoveredFile]:
    """Return `files` without those whose content is also in a sibling of another compression."""
    siblings: dict[str, list[Path]] = defaultdict(list)
    for path, _ in files:
        uncompressed = path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path
        siblings[os.path.abspath(uncompressed)].append(path)  # noqa: PTH100
    copies = {copy for paths in siblings.values() if len(paths) > 1 for copy in _find_copies(paths)}
    return [file for file in files if file.path not in copies]


def _find_copies(paths: list[Path]) -> Iterator[Path]:
    """Yield each of `paths` whose content is equal to, or a prefix of, that of one that is kept.

    A prefix is what a compressor that is still running has written. Equal names alone prove
    nothing: a ring buffer reuses `NAME` while `NAME.gz` holds older packets.
    """
    kept: list[Path] = []
    # The shortest name is the uncompressed file, which is the fastest to read.
    for path in sorted(filter(is_regular_file, paths), key=lambda path: len(path.name)):
        for index, other in enumerate(kept):
            if copy := _select_copy(other, path):
                kept[index] = other if copy == path else path
                yield copy
                break
        else:
            kept.append(path)


def _select_copy(first: Path, second: Path) -> Path | None:
    """Return `second` if `first` starts with its content, `first` for the reverse, else None."""
    with (
        suppress(OSError, CorruptInputError),  # the file's reader reports these
        open_decompressed(first) as first_stream,
        open_decompressed(second) as second_stream,
    ):
        while True:
            first_block, second_block = _read_block(first_stream), _read_block(second_stream)
            if first_block != second_block or len(first_block) < COPY_BYTES:
                if first_block.startswith(second_block):
                    return second
                return first if second_block.startswith(first_block) else None
    return None


def _read_block(stream: io.BufferedReader) -> bytearray:
    """Read `COPY_BYTES` from `stream`, or fewer if it ends or is truncated."""
    block = bytearray()
    with suppress(TruncatedInputError):
        while data := stream.read1(COPY_BYTES - len(block)):
            block += data
    return block
