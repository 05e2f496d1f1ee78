"""Row hashes, for finding equal rows."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.table.table import Table


def hash_columns(
    table: Table, columns: Sequence[str], normalize: Callable[[pl.Series], pl.Series] | None = None
) -> NDArray[np.uint64]:
    """Return a 64-bit hash of `columns` for each row of `table`; zeros if there are no columns.

    `normalize` is applied to each column first. Values are compared at full precision, unlike in
    `matrix.hash_rows`, which hashes a model's float32 inputs. The hashes differ between versions
    of polars: compare them, but never store them or order rows by them.
    """
    hashes = np.zeros(table.row_count, np.uint64)
    start = 0
    for batch in table.iter_batches(columns) if columns else ():
        values = pl.DataFrame(list(map(normalize, batch.get_columns()))) if normalize else batch
        hashes[start : start + batch.height] = values.hash_rows().to_numpy()
        start += batch.height
    return hashes
