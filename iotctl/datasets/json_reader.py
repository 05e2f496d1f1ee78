"""Block-wise parsing of JSON lines, such as Zeek's JSON logs and Suricata's EVE."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import polars as pl

from iotctl.datasets.csv_reader import BAD_ROWS, check_blank_line_count
from iotctl.datasets.dialect import MAX_ROW_BYTES
from iotctl.datasets.encoding import BOM, UTF8, decode_text
from iotctl.datasets.sources import InputFile
from iotctl.errors import IotctlError
from iotctl.table.table import get_batch_size

BLOCK_BYTES = 4 << 20
# polars infers a schema in time that is quadratic in the keys, and recurses into nested values.
MAX_KEYS = 2000
MAX_BRACKETS = 500
OTHER_EVENTS = "events other than flows"  # a key of the import step's `skipped`

# An object at the start, or on the second line: a comment above it must not make the file CSV.
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"|.*\n\{".*\}\r?\n')
_EVE_EVENT = re.compile(rb'"flow_id"\s*:.*?"event_type"|"event_type"\s*:\s*"(flow|alert|stats)"')
_EVE_FLOW_PATTERN = r'"event_type"\s*:\s*"flow"'

# The keys of a JSON object, each with the keys of its value; a scalar or an array has none.
type KeyTree = dict[str, KeyTree]


def is_json_lines(head: bytes) -> bool:
    """Return whether `head` starts a file of JSON objects."""
    return bool(_JSON_START.match(head))


@dataclass(frozen=True)
class JsonLayout:
    """The `keys` of all records in a file. If it `is_eve`, only its flow events are records."""

    keys: KeyTree
    is_eve: bool

    @property
    def column_names(self) -> list[str]:
        """The path of each value, such as `flow.age`."""
        return [".".join(path) for path in _iter_key_paths(self.keys)]


@dataclass
class JsonReader:
    """The reader of one file of JSON lines. All values are returned as text.

    Attributes:
        source: The file.
        skip_bad_rows: Whether a line that is not a JSON object is skipped instead of an error.
        skipped: The number of omitted lines, by reason.
    """

    source: InputFile
    skip_bad_rows: bool
    skipped: Counter[str] = field(default_factory=Counter)

    def scan_layout(self, head: bytes) -> JsonLayout:
        """Read the whole file, which starts with `head`, because any record may add a key."""
        layout = JsonLayout({}, bool(_EVE_EVENT.search(head)))
        for lines in self._iter_blocks(layout.is_eve):
            self._check_complexity(lines)
            try:
                schema = pl.scan_ndjson(_join_lines(lines), infer_schema_length=None)
                _merge_keys(layout.keys, schema.collect_schema())
            except pl.exceptions.PolarsError as error:
                if (valid_lines := self._drop_invalid_lines(lines)).height == lines.height:
                    raise self._describe_error(error) from None
                if valid_lines.height:
                    _merge_keys(layout.keys, self._parse_lines(valid_lines, None).schema)
            self._check_key_count(len(layout.column_names))
        if not layout.keys:
            records = "flow events" if layout.is_eve else "records"
            raise IotctlError(f"{self.source.name} has no {records}")
        return layout

    def iter_frames(self, layout: JsonLayout) -> Iterator[pl.DataFrame]:
        """Yield the records in batches that have the `column_names` of `layout`."""
        schema = _build_text_schema(layout.keys)
        paths = list(_iter_key_paths(layout.keys))
        for block in self._iter_blocks(layout.is_eve):
            for lines in block.iter_slices(get_batch_size(len(paths))):
                records = self._parse_lines(lines, schema)
                yield pl.DataFrame(
                    [_get_field(records, path).alias(str(i)) for i, path in enumerate(paths)]
                )

    def _iter_blocks(self, is_eve: bool) -> Iterator[pl.DataFrame]:
        """Yield the `number` and `text` of each line that is not blank or another EVE event."""
        line_count = blank_count = 0
        with self.source.open() as stream:
            while block := stream.read(BLOCK_BYTES):
                block += (last_line := stream.readline(MAX_ROW_BYTES))
                if len(last_line) == MAX_ROW_BYTES:
                    raise IotctlError(
                        f"{self.source.name} has a line of over {MAX_ROW_BYTES >> 20} MB"
                    )
                text = decode_text(block, UTF8, self.source.name, line_count).removeprefix(BOM)
                texts = pl.Series("text", [text.removesuffix("\n")]).str.split("\n")[0]
                lines = texts.str.strip_chars().to_frame("text")
                lines = lines.with_row_index("number", line_count + 1).filter(pl.col("text") != "")
                line_count += len(texts)
                blank_count += len(texts) - lines.height
                check_blank_line_count(blank_count, line_count, self.source.name)
                if is_eve:
                    # An incomplete line may be a flow event, so it is kept and reported.
                    is_other = ~lines["text"].str.contains(_EVE_FLOW_PATTERN)
                    is_other &= lines["text"].str.ends_with("}")
                    self.skipped[OTHER_EVENTS] += int(is_other.sum())
                    lines = lines.filter(~is_other)
                if lines.height:
                    yield lines

    def _parse_lines(
        self, lines: pl.DataFrame, schema: Mapping[str, pl.DataType] | None
    ) -> pl.DataFrame:
        """Parse `lines` with `schema`, or with an inferred schema if it is None."""
        with suppress(pl.exceptions.PolarsError):
            return pl.read_ndjson(_join_lines(lines), schema=schema, infer_schema_length=None)
        if (lines := self._drop_invalid_lines(lines)).is_empty():
            return pl.DataFrame(schema=schema)
        try:
            return pl.read_ndjson(_join_lines(lines), schema=schema, infer_schema_length=None)
        except pl.exceptions.PolarsError as error:
            raise self._describe_error(error) from None

    def _drop_invalid_lines(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Return the `lines` that are JSON objects; raise for another, unless it can be skipped."""
        is_valid = pl.Series(map(_is_json_object, lines["text"]), dtype=pl.Boolean)
        if not (self.skip_bad_rows or is_valid.all()):
            raise IotctlError(
                f"{self.source.name}, line {lines['number'].filter(~is_valid)[0]}: expected one "
                "JSON object on the line; fix it, or give --skip-bad-rows"
            )
        self.skipped[BAD_ROWS] += int((~is_valid).sum())
        return lines.filter(is_valid)

    def _check_complexity(self, lines: pl.DataFrame) -> None:
        """Raise `IotctlError` if `lines` exceed `MAX_KEYS` or one exceeds `MAX_BRACKETS`."""
        texts = lines["text"]
        bracket_counts = texts.str.count_matches(r"[\[{]")
        if len(numbers := lines["number"].filter(bracket_counts > MAX_BRACKETS)):
            raise IotctlError(
                f"{self.source.name}, line {numbers[0]}: the record has over {MAX_BRACKETS} "
                "objects and arrays"
            )
        self._check_key_count(texts.str.extract_all(r'[^"]*"\s*:').explode().n_unique())

    def _check_key_count(self, key_count: int) -> None:
        """Raise `IotctlError` if `key_count` exceeds `MAX_KEYS`."""
        if key_count > MAX_KEYS:
            raise IotctlError(f"{self.source.name} has over {MAX_KEYS:,} distinct keys")

    def _describe_error(self, error: Exception) -> IotctlError:
        """Return the error to report when polars raises `error` for valid JSON objects."""
        return IotctlError(
            f"{self.source.name} has records that do not fit one table, such as a key whose "
            f"value is not always an object ({str(error).splitlines()[0][:100]})"
        )


def _join_lines(lines: pl.DataFrame) -> bytes:
    """Return the column `text` of `lines` as the content of a file."""
    return str(lines["text"].str.join("\n").item()).encode()


def _is_json_object(text: str) -> bool:
    """Return whether `text` is one object in standard JSON, which has no NaN."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)
    except ValueError:
        return False


def _merge_keys(keys: KeyTree, schema: Mapping[str, object]) -> None:
    """Add the fields of `schema` to `keys`."""
    for name, dtype in schema.items():
        children = keys.setdefault(name, {})
        if isinstance(dtype, pl.Struct):
            _merge_keys(children, dtype.to_schema())


def _iter_key_paths(keys: KeyTree) -> Iterator[tuple[str, ...]]:
    """Yield the sequence of `keys` that leads to each scalar or array."""
    for name, children in keys.items():
        paths: Iterable[tuple[str, ...]] = _iter_key_paths(children) if children else [()]
        yield from ((name, *path) for path in paths)


def _build_text_schema(keys: KeyTree) -> dict[str, pl.DataType]:
    """Return the schema that reads each scalar or array in `keys` as text."""
    return {
        name: pl.Struct(_build_text_schema(children)) if children else pl.String()
        for name, children in keys.items()
    }


def _get_field(records: pl.DataFrame, path: tuple[str, ...]) -> pl.Series:
    """Return the values of `records` at the sequence of keys `path`."""
    column = records[path[0]]
    for name in path[1:]:
        column = column.struct.unnest()[name]
    return column
