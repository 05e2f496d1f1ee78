"""The table: rows that are read one batch at a time, and the recipe that made them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError, format_list
from iotctl.table.recipe import Recipe
from iotctl.table.roles import LABEL, SPLIT
from iotctl.table.steps.kind import AnyParams, StepKind

Mask = NDArray[np.bool_]
BatchReader = Callable[[list[str]], Iterable[pl.DataFrame]]

MAX_REPR_STEPS = 6
_HINTS = {
    LABEL: "; pipe it through iotctl label, or import it with --label COLUMN",
    SPLIT: "; pipe it through iotctl split",
}


def get_batch_size(column_count: int) -> int:
    """Return the rows in a batch and in a row group, which decrease with `column_count`."""
    return max(256, min(1 << 16, (4 << 20) // max(column_count, 1)))


@dataclass(frozen=True)
class Table:
    """An immutable table whose rows are read on demand.

    A method that returns a table keeps the order of the rows.

    Attributes:
        recipe: The features and the steps that made the table.
        schema: The name and type of each column.
        row_count: The number of rows.
        read_batches: Yields frames with at least the given columns. It can be called repeatedly.
    """

    recipe: Recipe
    schema: pl.Schema
    row_count: int
    read_batches: BatchReader

    @staticmethod
    def from_frame(frame: pl.DataFrame, recipe: Recipe) -> Table:
        """Return a table of the rows of `frame`, with `recipe`."""
        size = get_batch_size(frame.width)
        return Table(recipe, frame.schema, frame.height, lambda _: frame.iter_slices(size))

    def __repr__(self) -> str:
        """Return the table's size and its most recent steps."""
        kinds = [step.kind for step in self.recipe.steps]
        steps = ["...", *kinds[-MAX_REPR_STEPS:]] if len(kinds) > MAX_REPR_STEPS else kinds
        return (
            f"<iotctl.Table: {self.row_count:,} rows, {len(self.schema):,} columns, "
            f"{len(self.features):,} features; steps: {', '.join(steps) or 'none'}>"
        )

    @property
    def features(self) -> list[str]:
        """The names of the columns that models use as inputs."""
        return list(self.recipe.features)

    @property
    def text_features(self) -> list[str]:
        """The `features` whose values are text."""
        return [name for name in self.features if self.schema[name] == pl.String]

    def require_columns(self, *columns: str) -> None:
        """Raise `IotctlError` unless the table has all `columns`."""
        if missing := [name for name in columns if name not in self.schema]:
            hint = _HINTS.get(missing[0], "")
            raise IotctlError(f"the table has no column {format_list(missing)}{hint}")

    def iter_batches(self, columns: Iterable[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield non-empty frames with exactly `columns`, or with all columns for None."""
        names = list(dict.fromkeys(self.schema if columns is None else columns))
        self.require_columns(*names)
        for batch in self.read_batches(names):
            if batch.height:
                # Not `select`, which takes a name such as "^a.*$" for a pattern.
                yield (
                    batch if batch.columns == names else pl.DataFrame({n: batch[n] for n in names})
                )

    def read(self, columns: Iterable[str] | None = None) -> pl.DataFrame:
        """Read `columns` into memory. Filter or sample a table of unknown size first."""
        names = list(dict.fromkeys(self.schema if columns is None else columns))
        batches = list(self.iter_batches(names))
        return pl.concat(batches or [pl.DataFrame(schema={n: self.schema[n] for n in names})])

    def to_polars(self) -> pl.DataFrame:
        """Return all rows as a polars data frame, which does not carry the recipe."""
        return self.read()

    def encode_column(self, column: str = LABEL) -> tuple[NDArray[np.int32], list[str]]:
        """Return a code for each row, and the sorted distinct values of `column` as text.

        A code is an index into those values, or -1 for null.
        """
        code_by_value: dict[str, int] = {}
        codes = np.empty(self.row_count, np.int32)
        start = 0
        for batch in self.iter_batches([column]):
            values = batch[column].cast(pl.String)
            present = values.unique().drop_nulls().to_list()
            table_codes = np.array(
                [*(code_by_value.setdefault(v, len(code_by_value)) for v in present), -1], np.int32
            )
            batch_codes = values.cast(pl.Enum(present)).to_physical().cast(pl.Int32).fill_null(-1)
            codes[start : start + batch.height] = table_codes[batch_codes.to_numpy()]
            start += batch.height
        names = sorted(code_by_value)
        # The codes are in order of appearance; renumber them. -1 selects the extra last entry.
        rank = np.full(len(names) + 1, -1, np.int32)
        rank[[code_by_value[name] for name in names]] = np.arange(len(names))
        return rank[codes], names

    def compute_mask(self, condition: pl.Expr) -> Mask:
        """Return whether `condition` holds for each row; null counts as false."""
        parts = [
            batch.select(condition.fill_null(False)).to_series().to_numpy()
            for batch in self.iter_batches(condition.meta.root_names())
        ]
        return np.concatenate([np.empty(0, bool), *parts])

    def select_split(self, split: str) -> Table:
        """Return the rows of one `split`. Steps are fitted on `select_split(TRAIN)`."""
        return self.filter(self.compute_mask(pl.col(SPLIT) == split))

    def filter(self, keep: Mask) -> Table:
        """Return the rows for which `keep` is true."""

        def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
            for batch, rows in self._iter_with_slices(columns):
                if keep[rows].any():
                    yield batch.filter(pl.Series(keep[rows]))

        if keep.all():
            return self
        return replace(self, row_count=int(keep.sum()), read_batches=read_batches)

    def sample(self, limit: int, seed: int) -> Table:
        """Return at most `limit` rows, drawn uniformly with `seed` and without reading them."""
        if self.row_count <= limit:
            return self
        keep = np.zeros(self.row_count, bool)
        keep[np.random.default_rng(seed).choice(self.row_count, limit, replace=False)] = True
        return self.filter(keep)

    def attach(self, frame: pl.DataFrame) -> Table:
        """Add or replace the columns of `frame`. An Enum is kept compact, and is read as text."""
        if frame.height != self.row_count:
            raise ValueError(f"{frame.height} values for {self.row_count} rows")
        as_text = pl.selectors.enum().cast(pl.String)

        def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
            kept = [name for name in columns if name not in frame.schema]
            if not kept:
                for batch in frame.iter_slices(get_batch_size(frame.width)):
                    yield batch.with_columns(as_text)
                return
            for batch, rows in self._iter_with_slices(kept):
                yield batch.hstack(frame[rows].with_columns(as_text))

        added = frame.clear().with_columns(as_text).schema
        return replace(self, schema=pl.Schema({**self.schema, **added}), read_batches=read_batches)

    def derive(
        self,
        added_schema: Mapping[str, Any],
        input_columns: Sequence[str],
        compute: Callable[[pl.DataFrame], pl.DataFrame],
    ) -> Table:
        """Add or replace the columns of `added_schema`, which maps each name to its type.

        `compute` returns them for each batch, which contains at least `input_columns`.
        """

        def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
            kept = [name for name in columns if name not in added_schema]
            if len(kept) == len(columns):
                yield from self.read_batches(columns)
                return
            for batch in self.iter_batches([*kept, *input_columns]):
                computed = compute(batch)
                yield pl.DataFrame([(computed if n in added_schema else batch)[n] for n in columns])

        return replace(
            self, schema=pl.Schema({**self.schema, **added_schema}), read_batches=read_batches
        )

    def append(self, frame: pl.DataFrame) -> Table:
        """Add the rows of `frame` at the end, with nulls in the columns that it does not have."""

        def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
            yield from self.read_batches(columns)
            for batch in frame.iter_slices(get_batch_size(len(self.schema))):
                yield cast_to_schema(batch, {name: self.schema[name] for name in columns})

        return replace(self, row_count=self.row_count + frame.height, read_batches=read_batches)

    def drop(self, columns: Iterable[str]) -> Table:
        """Remove `columns` from the schema and from the features."""
        dropped = set(columns)
        schema = pl.Schema(
            {name: dtype for name, dtype in self.schema.items() if name not in dropped}
        )
        features = tuple(name for name in self.features if name not in dropped)
        return replace(self, schema=schema, recipe=replace(self.recipe, features=features))

    def with_recipe(self, recipe: Recipe) -> Table:
        """Return the same rows with `recipe`."""
        return replace(self, recipe=recipe)

    def add_step[Params: AnyParams](
        self, kind: StepKind[Params], params: Params, **details: Any
    ) -> Table:
        """Return the table with a new step. `details` are the keywords of `Recipe.add_step`."""
        return self.with_recipe(self.recipe.add_step(kind, params, **details))

    def _iter_with_slices(self, columns: list[str]) -> Iterator[tuple[pl.DataFrame, slice]]:
        """Yield each batch of `columns` with the slice of row positions that it covers."""
        start = 0
        for batch in self.iter_batches(columns):
            yield batch, slice(start, start + batch.height)
            start += batch.height


def cast_to_schema(frame: pl.DataFrame, schema: Mapping[str, Any]) -> pl.DataFrame:
    """Return `frame` with exactly the columns and types of `schema`; missing columns are null."""
    present = {column.name: column for column in frame.get_columns()}
    columns = []
    for name, dtype in schema.items():
        column = present.get(name)
        if column is None:
            column = pl.Series(name, dtype=dtype).extend_constant(None, frame.height)
        columns.append(column if column.dtype == dtype else column.cast(dtype))
    return pl.DataFrame(columns)
