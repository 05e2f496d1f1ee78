"""Block-wise parsing of the rows of a text table."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import polars as pl

from iotctl.datasets.dialect import HEAD_BYTES, MAX_COLUMNS, MAX_ROW_BYTES, CsvDialect
from iotctl.datasets.encoding import BOM, UTF8, decode_text
from iotctl.datasets.sources import InputFile
from iotctl.errors import IotctlError
from iotctl.table.table import get_batch_size

BLOCK_BYTES = 24 << 20
# The sample for schema inference has up to this many excerpts from across a file.
PROBE_COUNT = 32
PROBE_BYTES = 16 << 10
# The keys of the import step's `skipped`.
BLANK_ROWS = "blank rows"
REPEATED_HEADERS = "repeated headers"
BAD_ROWS = "rows of the wrong length"
TOTAL_ROWS = "rows of totals"
# Several times the rows of a spreadsheet, all of which it may save as blank lines.
MAX_BLANK_LINES = 4_000_000
LONG_LINE_BYTES = 8 << 10
# Empty fields after the last column are ignored, up to this many per line and block.
MAX_EXTRA_FIELDS_PER_LINE = 100
MAX_EXTRA_FIELDS_PER_BLOCK = 1 << 20
_TOTAL_TITLES = ("total", "totals", "grand total")


def check_blank_line_count(blank_count: int, line_count: int, file_name: str) -> None:
    """Raise `IotctlError` if `blank_count` is millions, and nearly all of `line_count`."""
    if blank_count > max(MAX_BLANK_LINES, 0.9 * line_count):
        raise IotctlError(
            f"{file_name} has over {MAX_BLANK_LINES:,} blank or comment lines; remove them"
        )


def _count_lines(block: bytes) -> int:
    """Return the number of LF characters in `block`, several times as fast as `bytes.count`."""
    data = np.frombuffer(block, np.uint8)
    slices = (data[start : start + HEAD_BYTES] for start in range(0, len(data), HEAD_BYTES))
    return sum(int(np.count_nonzero(part == ord("\n"))) for part in slices)  # fits in the cache


def _extend_to_line_end(file: IO[bytes], size: int, line_end: bytes) -> int:
    """Return `size`, extended to the next `line_end` in `file`, so a block needs no trimming."""
    return size + os.pread(file.fileno(), PROBE_BYTES, file.tell() + size).find(line_end) + 1


@dataclass
class CsvReader:
    """The reader of one text file.

    Each block is parsed by the first method that succeeds: by polars with `dtype_hints`, by polars
    as text, or row by row. Each is slower and more tolerant than the one before.

    Attributes:
        source: The file.
        dialect: Its syntax.
        column_names: The names of the resulting columns.
        dtype_hints: The expected dtypes of numeric columns. Other columns are returned as text.
        skip_bad_rows: Whether a row with the wrong field count is skipped instead of an error.
        skipped: The number of omitted rows, by reason.
        line_count: The number of lines parsed so far, for error messages.
        empty_line_count: The number of blank and comment lines among them.
    """

    source: InputFile
    dialect: CsvDialect
    column_names: Sequence[str]
    dtype_hints: dict[str, pl.DataType]
    skip_bad_rows: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    line_count: int = 0
    empty_line_count: int = 0

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        """Yield one frame for each block, while a thread parses the next block."""
        self.line_count = self.dialect.data_line_index
        with self.source.open() as stream, ThreadPoolExecutor(1) as prefetcher:
            frames = map(self._parse_block, self._skip_blank_blocks(self._iter_blocks(stream)))
            next_frame = prefetcher.submit(next, frames, None)
            while (frame := next_frame.result()) is not None:
                check_blank_line_count(self.skipped[BLANK_ROWS], self.line_count, self.source.name)
                next_frame = prefetcher.submit(next, frames, None)
                yield self._drop_total_row(frame)

    def read_sample(self) -> pl.DataFrame:
        """Return the first rows and, if the file is uncompressed, rows from across the file."""
        with self.source.open() as stream:
            chunks = [next(self._iter_blocks(stream, HEAD_BYTES), b"")]
            size = self.source.path.stat().st_size
            if self.source.has_random_access and size - (start := stream.tell()) > PROBE_BYTES:
                step = max((size - start) // PROBE_COUNT, 1 << 20)
                for offset in range(size - PROBE_BYTES, start, -step):
                    stream.seek(offset)
                    probe = self._normalize_separators(stream.read(PROBE_BYTES))
                    # A probe that contains a quote may start inside a quoted field. An error about
                    # its encoding would have a wrong line number.
                    if (self.dialect.quote or "\0").encode() not in probe and probe.isascii():
                        chunks.append(probe[probe.find(b"\n") + 1 : probe.rfind(b"\n") + 1])
        self.line_count, self.skip_bad_rows = self.dialect.data_line_index, True
        return self._drop_total_row(self._parse_block(b"".join(chunks)))

    def _normalize_separators(self, data: bytes) -> bytes:
        """Convert the dialect's CR line ends and tab aliases in `data` to LF and tabs."""
        if self.dialect.has_cr_line_ends:
            data = data.replace(b"\r", b"\n")
        if self.dialect.tab_alias:
            data = data.replace(self.dialect.tab_alias.encode(), b"\t")
        return data

    def _iter_blocks(self, stream: IO[bytes], block_size: int | None = None) -> Iterator[bytes]:
        """Yield the data rows of `stream` in blocks of about `block_size` bytes that end at a row.

        The default size corresponds to one row group, up to `BLOCK_BYTES`.
        """
        line_end = b"\r" if self.dialect.has_cr_line_ends else b"\n"
        head = stream.read(HEAD_BYTES)
        lines = head.splitlines(keepends=True)
        start_offset = sum(map(len, lines[: self.dialect.data_line_index]))
        start_offset = start_offset or len(head) - len(head.removeprefix(BOM.encode()))
        block_size = block_size or min(
            get_batch_size(self.dialect.column_count) * len(head) // len(lines), BLOCK_BYTES
        )
        remainder = b""
        for chunk in self._iter_chunks(stream, head[start_offset:], block_size, line_end):
            data = remainder + chunk
            end_offset = self._find_last_row_end(data, line_end)
            if len(data) - end_offset > MAX_ROW_BYTES:
                raise IotctlError(
                    f"{self.source.name} has a row of over {MAX_ROW_BYTES >> 20} MB; "
                    "check for an unclosed quote"
                )
            remainder = data[end_offset:]
            if end_offset and len(chunk) < block_size and remainder.strip(b"\x1a"):
                remainder = data  # keep an unterminated last row in the same block
            elif end_offset:
                yield self._normalize_separators(data[:end_offset])
        if remainder := remainder.rstrip(b"\x1a"):  # 0x1A is the end-of-file marker of DOS
            yield self._normalize_separators(
                remainder if remainder.endswith(line_end) else remainder + line_end
            )

    def _skip_blank_blocks(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the `blocks` that have a value, and count the lines of the others as blank rows."""
        blank_bytes = f"{self.dialect.separator} \r\n".encode()
        for block in blocks:
            if block.lstrip(blank_bytes):
                yield block
                continue
            self.line_count += (line_count := _count_lines(block))
            self.skipped[BLANK_ROWS] += line_count
            check_blank_line_count(self.skipped[BLANK_ROWS], self.line_count, self.source.name)

    def _iter_chunks(
        self, stream: IO[bytes], first_bytes: bytes, size: int, line_end: bytes
    ) -> Iterator[bytes]:
        """Yield `first_bytes`, which were just read from `stream`, and the rest, in chunks.

        A chunk has `size` bytes or, in a file with random access, extends to the next `line_end`.
        """
        if self.source.has_random_access:
            stream.seek(-len(first_bytes), io.SEEK_CUR)
            yield from iter(lambda: stream.read(_extend_to_line_end(stream, size, line_end)), b"")
        else:
            yield first_bytes + stream.read(max(size - len(first_bytes), 0))
            yield from iter(lambda: stream.read(size), b"")

    def _find_last_row_end(self, data: bytes, line_end: bytes) -> int:
        """Return the offset after the last `line_end` in `data` that is outside quotes, or 0."""
        last_offset = offset = data.rfind(line_end) + 1
        quote = (self.dialect.quote or "").encode()
        if quote and quote in data and data.count(quote, 0, offset) % 2:
            # With an odd quote count, the last line ends inside a quoted field. Search back for
            # the row's start; if there is none nearby, the quote is a literal character.
            while offset:
                previous_offset = data.rfind(line_end, 0, offset - 1) + 1
                if last_offset - previous_offset >= HEAD_BYTES:
                    break
                if data.count(quote, previous_offset, offset) % 2:
                    return previous_offset
                offset = previous_offset
        return last_offset

    def _parse_block(self, block: bytes) -> pl.DataFrame:
        """Parse `block`, and drop its blank rows, comments and repeated headers."""
        schema = {name: self.dtype_hints.get(name, pl.String()) for name in self.column_names}
        text_schema = dict.fromkeys(self.column_names, pl.String())
        self._check_long_lines(block)
        frame = self._parse_with_polars(block, schema) if schema != text_schema else None
        if frame is not None:
            self.line_count += frame.height
            return self._drop_blank_rows(frame)
        for pattern, replacement in self.dialect.edits:
            block = re.sub(pattern.encode(), replacement.encode(), block)
        text = decode_text(block, UTF8, self.source.name, self.line_count)
        # The leading LF lets the patterns match the first line too.
        rows = re.sub(rb"\n[ \r\n]*\n", b"\n", b"\n" + block)
        line_count = _count_lines(block)
        blank_count = line_count + 1 - _count_lines(rows)
        if self.dialect.comment_prefix:
            rows = re.sub(rb"\n" + self.dialect.comment_prefix.encode() + rb".*", b"", rows)
        self.empty_line_count += line_count + 1 - _count_lines(rows)
        check_blank_line_count(
            self.empty_line_count, self.line_count + line_count, self.source.name
        )
        frame = self._parse_with_polars(rows[1:], text_schema)
        if frame is None:
            self._check_extra_fields(block, line_count)
            frame = self._parse_row_by_row(text)
        else:
            self.skipped[BLANK_ROWS] += blank_count
        self.line_count += line_count
        frame = self._drop_blank_rows(self._drop_repeated_headers(frame))
        for name in [name for name in self.column_names if name in self.dtype_hints]:
            self._update_dtype_hint(frame[name])
        return frame

    def _check_long_lines(self, block: bytes) -> None:
        """Raise `IotctlError` if a long line of `block` has over `MAX_COLUMNS` fields.

        The parsers would allocate memory for each field before they reject the line.
        """
        offset = 0
        while (end := block.find(b"\n", offset)) >= 0:
            if end - offset > LONG_LINE_BYTES:
                start = block.rfind(b"\n", 0, offset) + 1
                if self._count_separators(block[start:end]) > MAX_COLUMNS:
                    line = self.line_count + _count_lines(block[:end]) + 1
                    raise IotctlError(
                        f"{self.source.name}, line {line}: the row has over {MAX_COLUMNS:,} fields"
                    )
            offset = end + LONG_LINE_BYTES

    def _check_extra_fields(self, block: bytes, line_count: int) -> None:
        """Raise `IotctlError` if the `line_count` lines of `block` have far too many fields."""
        field_count = self._count_separators(block) + line_count
        extra_count = field_count - line_count * self.dialect.column_count
        if extra_count > max(MAX_EXTRA_FIELDS_PER_BLOCK, MAX_EXTRA_FIELDS_PER_LINE * line_count):
            raise IotctlError(
                f"{self.source.name} has rows of about {field_count // line_count:,} fields, but "
                f"the table has {self.dialect.column_count} columns"
            )

    def _count_separators(self, data: bytes) -> int:
        """Return the number of field separators in `data` that are outside quotes."""
        if (quote := self.dialect.quote) and quote.encode() in data:
            data = re.sub(f"{quote}[^{quote}]*{quote}".encode(), b"", data)
        return data.count(self.dialect.separator.encode())

    def _update_dtype_hint(self, column: pl.Series) -> None:
        """Widen or remove the hint for `column` if its text does not parse with that dtype.

        One wrong hint would force every later block onto the slower text path.
        """
        for dtype in (self.dtype_hints.pop(column.name), pl.Float64()):
            if column.cast(dtype, strict=False).null_count() == column.null_count():
                self.dtype_hints[column.name] = dtype
                return

    def _parse_with_polars(
        self, block: bytes, schema: Mapping[str, pl.DataType]
    ) -> pl.DataFrame | None:
        """Parse `block` with `schema`; return None unless each line is one complete row."""
        separator, quote = self.dialect.separator, self.dialect.quote
        has_quotes = quote is not None and quote.encode() in block
        # polars pads short lines with nulls, so many of them would exhaust the memory.
        if (line_count := _count_lines(block)) * len(schema) > len(block):
            return None
        try:
            frame = pl.read_csv(
                block,
                has_header=False,
                schema=schema,
                separator=separator,
                quote_char=quote if has_quotes else None,
            )
        except pl.exceptions.PolarsError:
            return None
        if has_quotes and (frame.height != line_count or f"{separator} {quote}".encode() in block):
            return None
        # polars silently pads a short row with nulls, so count the separators.
        expected_count = frame.height * (frame.width - 1)
        if frame[:, -1].has_nulls() and self._count_separators(block) != expected_count:
            return None
        return frame

    def _parse_row_by_row(self, text: str) -> pl.DataFrame:
        """Parse the block `text` with the csv module, which can locate each malformed row."""
        dialect, rows, line = self.dialect, [], self.line_count + 1
        reader = csv.reader(
            io.StringIO(text, None),
            delimiter=dialect.separator,
            quotechar=dialect.quote,
            quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
            escapechar="\\" if dialect.quote == "'" else None,
            skipinitialspace=True,
        )
        for row in reader:
            if not any(map(str.strip, row)):
                self.skipped[BLANK_ROWS] += 1
            elif dialect.comment_prefix and row[0].startswith(dialect.comment_prefix):
                pass
            elif len(row) >= dialect.column_count and not any(
                map(str.strip, row[dialect.column_count :])
            ):
                if reader.line_num + self.line_count > line and row[-1].endswith("\n"):
                    raise IotctlError(f"{self.source.name}, line {line}: a quote is not closed")
                rows.append(row[: dialect.column_count])
            elif self.skip_bad_rows:
                self.skipped[BAD_ROWS] += self.line_count + reader.line_num + 1 - line
            else:
                raise IotctlError(
                    f"{self.source.name}, line {line}: {len(row)} fields, but the table has "
                    f"{dialect.column_count} columns; fix the row, or give --skip-bad-rows"
                )
            line = self.line_count + reader.line_num + 1
        return pl.DataFrame(rows, schema=dict.fromkeys(self.column_names, pl.String), orient="row")

    def _drop_repeated_headers(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` without the rows that equal the header."""
        if not self.dialect.header:
            return frame
        is_header = pl.repeat(True, frame.height, eager=True)
        for column, name in zip(frame, self.dialect.header, strict=True):
            is_header &= column.fill_null("").str.strip_chars(f' "{BOM}') == name
            if not is_header.any():
                return frame
        self.skipped[REPEATED_HEADERS] += int(is_header.sum())
        return frame.filter(~is_header)

    def _drop_total_row(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` without its last row, if that is a spreadsheet's row of totals."""
        last_row = frame.row(-1) if frame.height else ("",)
        if None in last_row and str(last_row[0]).strip(" :").lower() in _TOTAL_TITLES:
            self.skipped[TOTAL_ROWS] += 1
            return frame.head(-1)
        return frame

    def _drop_blank_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` without the rows in which every value is null."""
        if all(column.has_nulls() for column in frame):
            is_blank = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
            self.skipped[BLANK_ROWS] += int(is_blank.sum())
            return frame.filter(~is_blank)
        return frame
