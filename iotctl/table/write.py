"""Write a stream of batches as one Parquet or CSV file."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import IO

import polars as pl

from iotctl.errors import IotctlError
from iotctl.table.checksum import add_checksum
from iotctl.table.table import get_batch_size

# Text that a spreadsheet would evaluate as a formula. A lone dash and signed numbers are harmless.
FORMULA_PATTERN = r"^([=@\t\r]|[+-].*[^\d.eE+-])"
# A float column with more than MAX_PLAIN_VALUES distinct values in this many rows rarely repeats.
ENCODING_SAMPLE_ROWS, MAX_PLAIN_VALUES = 1024, 900


def rebatch_frames(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Merge small `batches` into frames of about a row group. At least one frame is yielded."""
    buffered: list[pl.DataFrame] = []
    row_count, has_yielded = 0, False
    for batch in batches:
        buffered.append(batch)
        row_count += batch.height
        if row_count >= get_batch_size(batch.width) * 2 // 5:
            yield pl.concat(buffered, rechunk=len(buffered) > 1)
            buffered, row_count, has_yielded = [], 0, True
    if row_count or not has_yielded:
        yield pl.concat(buffered, rechunk=True)


def write_parquet(
    file: IO[bytes],
    batches: Iterable[pl.DataFrame],
    get_footer: Callable[[], Mapping[str, str]],
    required_columns: Collection[str] = (),
) -> None:
    """Write one or more `batches` to `file`, with the key-value metadata from `get_footer`.

    The first batch gives the schema, and `get_footer` is called after the last. The
    `required_columns` must have no nulls; they are stored without validity, which is faster.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    groups = rebatch_frames(batches)
    first = next(groups)
    if name := next((name for name in first.columns if "\0" in name), None):
        raise IotctlError(f"the column name {name!r} contains a NUL; rename the column or class")
    fields = first.clear().to_arrow().schema
    schema = pa.schema(field.with_nullable(field.name not in required_columns) for field in fields)
    writer = pq.ParquetWriter(
        file,
        schema,
        compression="lz4",
        use_dictionary=[name for name, dtype in first.schema.items() if dtype == pl.String],
        column_encoding={c.name: name for c in first if (name := _select_encoding(c))},
        write_batch_size=1 << 14,
        write_statistics=False,
        write_page_checksum=True,
        # A stored schema would hide the footer from pyarrow, and a copy would lose the recipe.
        store_schema=False,
        # Arrow's default allocator retains about 10 MB more.
        memory_pool=pa.system_memory_pool(),
    )

    def write_group(group: pl.DataFrame) -> None:
        # `group` outlives `arrow`. If Arrow held the last reference to a NumPy buffer, polars
        # would free it only during its next call, after the next batch has been allocated.
        arrow = group.to_arrow()
        if required_columns:
            arrow = pa.Table.from_arrays(arrow.columns, schema=schema)
        writer.write_table(arrow)

    # One group is encoded while the next is computed.
    with writer, ThreadPoolExecutor(1) as encoder:
        pending: Future[None] = encoder.submit(lambda: None)
        groups = chain(iter([first]), groups)  # chain would keep a list alive to the end
        del first
        for group in groups:
            pending.result()
            pending = encoder.submit(write_group, group)
        pending.result()
        writer.add_key_value_metadata(add_checksum(writer.schema.names, get_footer()))


def _select_encoding(column: pl.Series) -> str | None:
    """Return the Parquet encoding for values like those of `column`, or None for the default.

    Delta-encoded integers are smaller than plain ones and faster to read, but a constant column
    compresses in half the time as it is. Floats that rarely repeat hardly compress, and the attempt
    takes less than half as long when they are split into bytes.
    """
    if column.dtype == pl.Int64 and column.min() != column.max():
        return "DELTA_BINARY_PACKED"
    if column.dtype.is_float() and column.head(ENCODING_SAMPLE_ROWS).n_unique() > MAX_PLAIN_VALUES:
        return "BYTE_STREAM_SPLIT"
    return None


def write_csv(file: IO[bytes], batches: Iterable[pl.DataFrame]) -> None:
    """Write `batches` to `file` as CSV with one header line."""
    for index, batch in enumerate(batches):
        text = pl.DataFrame([_convert_for_csv(column) for column in batch.get_columns()])
        if index == 0:
            text.columns = _escape_formulas(pl.Series(text.columns)).to_list()
        file.write(text.write_csv(include_header=index == 0).encode())


def _convert_for_csv(column: pl.Series) -> pl.Series:
    """Return `column` as values that CSV can hold, with formulas escaped.

    Bytes become hexadecimal, durations ISO 8601, lists of numbers space-separated, and other nested
    values JSON.
    """
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        return column.dt.to_string("iso")
    if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_numeric():
        return column.cast(pl.List(pl.String)).list.join(" ")
    if column.dtype.is_nested():
        texts = [
            value if value is None else json.dumps(value, default=str) for value in column.to_list()
        ]
        return pl.Series(column.name, texts, pl.String)
    return _escape_formulas(column) if column.dtype == pl.String else column


def _escape_formulas(text: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each value of `text` that a spreadsheet would evaluate."""
    return text.str.replace(FORMULA_PATTERN, "'$1")
