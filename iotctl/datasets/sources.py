"""Selection of the tables among input files, directories, pipes and zip archives."""

import hashlib
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import IO

from iotctl.datasets.encoding import TranscodingStream
from iotctl.errors import IotctlError
from iotctl.io.compression import COMPRESSION_SUFFIXES, decompress_stream, is_compressed
from iotctl.io.discovery import find_files, get_natural_sort_key, is_hidden
from iotctl.io.formats import FileFormat, detect_format
from iotctl.io.guard import check_outputs
from iotctl.io.streams import COPY_BYTES, STDIN, get_display_name, is_regular_file, open_binary
from iotctl.io.temporary import get_temporary_directory
from iotctl.table.read import INDEX_NAME, check_finished, is_table_directory, open_file
from iotctl.table.steps.datasets import IMPORT_STEP

_COMPRESSION = "|".join(map(re.escape, COMPRESSION_SUFFIXES))
_TABLE_NAME = re.compile(
    rf"\.(csv|tsv|arff|parquet|log|labell?ed|zip|jsonl|ndjson)({_COMPRESSION})?$", re.IGNORECASE
)
# A file with such a name is imported only if its content is a table.
_CANDIDATE_NAME = re.compile(
    rf"(?!readme|licen[cs]e)[^.]+(.*\.(txt|tab|json(\.\d+)?|dat\w*))?({_COMPRESSION})?$",
    re.IGNORECASE,
)
# The methods that `zipfile` decompresses. Windows uses another, Deflate64, for large files.
_ZIP_METHODS = (
    *(zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED),
    *(zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD),
)


@dataclass(frozen=True)
class InputFile:
    """A file, a member of a zip archive, or a directory of parts.

    Attributes:
        name: The name for messages and for the `capture` column.
        path: The absolute path of the file, archive or directory.
        member: The name inside the zip archive `path`.
        is_explicit: Whether the user named it or it has a table's extension. An invalid file is
            then an error; otherwise it is skipped.
        encoding: The encoding from which `open` converts the content to UTF-8, if any.
    """

    name: str
    path: Path
    member: str | None = None
    is_explicit: bool = True
    encoding: str | None = None

    @property
    def file_path(self) -> Path:
        """The regular file that changes whenever the table changes."""
        return self.path / INDEX_NAME if self.path.is_dir() else self.path

    @property
    def has_random_access(self) -> bool:
        """Whether `file_path` holds the content directly, so that `open` can seek in it."""
        return self.member is None and self.encoding is None and not is_compressed(self.file_path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content."""
        with self._open_stored() as stored:
            stream = decompress_stream(stored, self.name)
            if self.encoding:
                stream = io.BufferedReader(TranscodingStream(stream, self.encoding, self.name))
            yield stream

    def compute_sha256(self) -> str:
        """Return the hash of the file or archive member, as `sha256sum` prints it."""
        with self._open_stored() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]

    @contextmanager
    def _open_stored(self) -> Iterator[IO[bytes]]:
        """Open the file or archive member without decompressing it."""
        with ExitStack() as stack, _translate_zip_errors(self.name):
            stream: IO[bytes] = stack.enter_context(self.file_path.open("rb"))
            if self.member is not None:
                stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
            yield stream


def find_sources(
    paths: Sequence[Path], output_path: Path | None, skipped_files: list[str], stack: ExitStack
) -> Iterator[InputFile]:
    """Yield the possible tables at `paths`, each once, and append other names to `skipped_files`.

    An earlier import at `output_path` is ignored; any other input there is an error. A pipe is
    copied to a temporary file, because it may be read several times; `stack` deletes the copy.
    """
    resolved_output = output_path and output_path.resolve()
    for path, is_explicit in find_files(paths, is_leaf=is_table_directory):
        source = InputFile(get_display_name(path), path.absolute())
        if not is_explicit and path.resolve() == resolved_output:
            if _is_import_output(path):
                continue
            check_outputs({"-o": output_path}, [path])
        if path != STDIN and path.is_dir():
            check_finished(path)
            yield source
        elif not is_regular_file(path):
            yield from _expand_archive(
                replace(source, path=_spool_pipe(path, stack)), skipped_files
            )
        elif is_explicit or _TABLE_NAME.search(path.name):
            yield from _expand_archive(source, skipped_files)
        elif _CANDIDATE_NAME.match(path.name):
            yield from _expand_archive(replace(source, is_explicit=False), skipped_files)
        else:
            skipped_files.append(source.name)


def _is_import_output(path: Path) -> bool:
    """Return whether `path` is an unfinished table, or a table whose last step is an import."""
    if path.is_dir():
        path /= INDEX_NAME
        if not path.exists():
            return True
    if detect_format(path) != FileFormat.PARQUET:
        return False
    return any(map(IMPORT_STEP.matches, open_file(path)[0].recipe.steps[-1:]))


def _spool_pipe(pipe_path: Path, stack: ExitStack) -> Path:
    """Copy `pipe_path` to a temporary file that `stack` deletes, and return that file's path."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile(dir=get_temporary_directory()))  # noqa: SIM115
    with open_binary(pipe_path) as pipe:
        shutil.copyfileobj(pipe, copy, COPY_BYTES)
    copy.flush()
    return Path(copy.name)


def _expand_archive(source: InputFile, skipped_files: list[str]) -> Iterator[InputFile]:
    """Yield the possible tables in `source` if it is a zip archive, else `source` itself.

    The names of the other members are appended to `skipped_files`.
    """
    if not source.has_random_access or detect_format(source.path) != FileFormat.ZIP:
        yield source
        return
    with _translate_zip_errors(source.name), zipfile.ZipFile(source.path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    members = [entry.filename for entry in entries if not is_hidden(entry.filename)]
    if {"[Content_Types].xml", "mimetype"} & set(members):
        raise IotctlError(f"{source.name} is a spreadsheet; save it as CSV")
    if any(entry.flag_bits & 1 for entry in entries):
        raise IotctlError(f"{source.name} is encrypted; unzip it first")
    for member in sorted(members, key=get_natural_sort_key):
        name, base_name = f"{source.name}/{member}", PurePath(member).name
        is_explicit = bool(_TABLE_NAME.search(base_name)) or (
            source.is_explicit and len(members) == 1
        )
        if is_explicit or _CANDIDATE_NAME.match(base_name):
            if archive.getinfo(member).compress_type not in _ZIP_METHODS:
                raise IotctlError(
                    f"{name} has an unsupported compression method, such as Deflate64; "
                    "unzip the archive first"
                )
            yield InputFile(name, source.path, member, is_explicit)
        else:
            skipped_files.append(name)


@contextmanager
def _translate_zip_errors(name: str) -> Iterator[None]:
    """Convert the exceptions of `zipfile` to an `IotctlError` about the input `name`."""
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, IotctlError):
            raise
        raise IotctlError(f"{name} is truncated or corrupt ({error}); fetch it again") from error
