"""The stages between labelling and training."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, get_args

from iotctl.api.tables import TableSource, read_table
from iotctl.api.validation import (
    DEFAULT_SEED,
    PathLike,
    check_choice,
    check_range,
    check_seed,
    to_strings,
)
from iotctl.errors import UsageError, format_list
from iotctl.io.guard import to_path

if TYPE_CHECKING:
    from iotctl.table.table import Table

BalanceMethod = Literal["both", "under", "smote"]
Estimator = Literal["bins", "knn"]

DEFAULT_RATIOS = "80/10/10"
DEFAULT_NEIGHBOURS = 5
DEFAULT_DONORS = 10_000
DEFAULT_THRESHOLD_NATS = 0.1  # as in ABCNN-IDS
DEFAULT_ESTIMATOR: Estimator = "bins"
DEFAULT_BALANCE_METHOD: BalanceMethod = "both"
MAX_FOLDS = 100
MAX_NEIGHBOURS = 100
MAX_DONORS = 250_000

logger = logging.getLogger(__name__)


def derive_features(table: TableSource, columns: Mapping[str, str] | Sequence[str]) -> Table:
    """Add features that are computed from each row. An exported model computes them again.

    Args:
        table: The input, in any form that `read_table` accepts.
        columns: Each new feature's name and its expression in polars' SQL, as a mapping or as
            `NAME=SQL` strings. An expression can read the features before it.

    Example:
        >>> table = iotctl.derive_features("flows.parquet", {"ssh": "dst_port = 22"})
        >>> table.features[-1]
        'ssh'
    """
    definitions = (
        columns.items()
        if isinstance(columns, Mapping)
        else map(_split_definition, to_strings(columns))
    )
    expressions: dict[str, str] = {}
    for name, text in definitions:
        if not re.fullmatch(r"\w+", name) or name in expressions:
            raise UsageError(
                f"--column {name!r}: give each feature its own name, of letters, digits and _"
            )
        expressions[name] = text

    from iotctl.prepare.derive import add_features
    from iotctl.prepare.expressions import parse_expression

    for name, text in expressions.items():
        parse_expression(name, text)
    return add_features(read_table(table), expressions)


def filter_tcp(table: TableSource, *, column: str | None = None) -> Table:
    """Keep the TCP rows. A model trained on the result scores no other protocol.

    Args:
        table: The input, in any form that `read_table` accepts.
        column: The column that holds 6 or `tcp`. Default: `protocol`, `proto` or `protocol_type`.

    Example:
        >>> iotctl.filter_tcp("flows.parquet").to_polars()["protocol"].unique().to_list()
        [6]
    """
    from iotctl.prepare import filter_tcp as stage
    from iotctl.table.roles import LABEL

    source = read_table(table)
    filtered = stage.filter_tcp(source, column)
    if logger.isEnabledFor(logging.INFO):
        summary = f"kept {filtered.row_count:,} of {source.row_count:,} rows"
        if LABEL in source.schema and filtered.row_count < source.row_count:
            removed = sorted(set(source.encode_column()[1]) - set(filtered.encode_column()[1]))
            summary += f"; no rows are left of {format_list(removed)}" if removed else ""
        logger.info(summary)
    return filtered


def split_rows(
    table: TableSource,
    *,
    by: str | None = None,
    ratios: str | Sequence[float] = DEFAULT_RATIOS,
    folds: int | None = None,
    fold: int | None = None,
    test: PathLike | None = None,
    hold_out: str | Sequence[str] | None = None,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Add the columns `split` and `twin`, replacing any earlier split.

    Args:
        table: A labelled table on which no step has been fitted.
        by: `time`, `random`, `twins`, or a column whose equal values stay in one split.
            Default: `time` if the rows have times, else `random`.
        ratios: The relative sizes of the training, validation and test sets.
        folds: The number of cross-validation folds.
        fold: The fold to test on, from 1 to `folds`.
        test: A predefined test set: a table or a data-set file.
        hold_out: Classes whose rows are all test rows.
        seed: The seed of every random choice.

    Example:
        >>> table = iotctl.split_rows("flows.parquet", ratios=(60, 20, 20))
        >>> sorted(table.to_polars()["split"].unique())
        ['test', 'train', 'valid']
    """
    check_seed(seed)
    check_range("--folds", folds, 2, MAX_FOLDS)
    if (folds is None) != (fold is None):
        raise UsageError("--folds N and --fold K go together: run once for each K from 1 to N")
    if folds and fold not in range(1, folds + 1):
        raise UsageError(f"--fold counts from 1 to {folds}, so it cannot be {fold}")
    if folds and test:
        raise UsageError("--folds and --test both choose the test rows; use one of them")
    if by in ("label", "split", "twin"):
        raise UsageError(f"cannot split by {by}; use time, random, capture, twins or a column")
    parsed_ratios = _parse_ratios(ratios)
    test_path = None if test is None else to_path(test, "--test")

    from iotctl.prepare.split import SplitOptions, assign_splits

    source = read_table(table)
    input_row_count, test_set = source.row_count, None
    if test_path:
        from iotctl.prepare.test_set import keep_shared_features, read_test_set

        test_set = str(test), read_test_set(test_path, source)
        input_row_count += test_set[1].row_count
        source = keep_shared_features(source, test_set[1])
    options = SplitOptions(by, seed, parsed_ratios, folds, fold, to_strings(hold_out))
    result = assign_splits(source, options, test_set)
    if dropped_count := input_row_count - result.row_count:
        logger.warning(f"dropped {dropped_count:,} rows outside the test file, of held-out classes")
    return result


def impute_missing(
    table: TableSource,
    *,
    k: int = DEFAULT_NEIGHBOURS,
    donors: int = DEFAULT_DONORS,
    as_published: bool = False,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Replace missing and infinite numbers with the mean of the nearest training rows.

    Args:
        table: A labelled table. It is split first if it has no split.
        k: The number of neighbours to average.
        donors: The maximum number of training rows to search.
        as_published: Fit on all rows, as the paper does, and mark the result as leaked.
        seed: The seed of every random choice.

    Example:
        >>> iotctl.impute_missing("flows.parquet", k=3).recipe.steps[-1].kind
        'impute-knn'
    """
    check_range("-k", k, 1, MAX_NEIGHBOURS)
    check_range("--donors", donors, 1, MAX_DONORS)
    check_seed(seed)

    from iotctl.prepare.impute import impute_table
    from iotctl.table.steps.preparation import IMPUTE_STEP

    result, missing_counts = impute_table(read_table(table), k, donors, seed, as_published)
    if missing_counts:
        columns = (f"{name} ({count:,})" for name, count in missing_counts.most_common())
        logger.info(f"filled {missing_counts.total():,} values: {format_list(columns, 5)}")
    else:
        logger.info("no numbers are missing")
    if empty := result.recipe.get_last_step(IMPUTE_STEP).params["empty"]:
        logger.warning(f"no donor has a value for {format_list(empty)}, which is filled with 0")
    return result


def select_features(
    table: TableSource,
    *,
    threshold: float | None = None,
    top: int | None = None,
    estimator: Estimator = DEFAULT_ESTIMATOR,
    as_published: bool = False,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Keep the features that have the most mutual information with the label.

    Args:
        table: A labelled table. It is split first if it has no split.
        threshold: The score, in nats, that a feature must exceed. Default: 0.1 without `top`.
        top: The maximum number of features to keep.
        estimator: `bins` for a histogram, or `knn` for scikit-learn's slower estimate.
        as_published: Fit on all rows, as the paper does, and mark the result as leaked.
        seed: The seed of every random choice.

    Example:
        >>> len(iotctl.select_features("flows.parquet", top=24).features)
        24
    """
    check_range("--threshold", threshold, 0)
    check_range("--top", top, 1)
    check_choice("--estimator", estimator, get_args(Estimator))
    check_seed(seed)
    if threshold is None and top is None:
        threshold = DEFAULT_THRESHOLD_NATS

    from iotctl.prepare.feature_selection import select_by_information

    return select_by_information(read_table(table), threshold, top, estimator, seed, as_published)


def balance_classes(
    table: TableSource,
    *,
    method: BalanceMethod = DEFAULT_BALANCE_METHOD,
    to: int | None = None,
    k: int = DEFAULT_NEIGHBOURS,
    as_published: bool = False,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Resample the training rows so that every class has the same size.

    Args:
        table: A labelled table. It is split first if it has no split.
        method: `under` under-samples large classes, `smote` over-samples small ones; or `both`.
        to: The number of training rows of each class. Default: the mean class size for `both`,
            the median for `under` and the maximum for `smote`, up to a million rows in all.
        k: The number of neighbours that SMOTE interpolates with.
        as_published: Resample all rows, as the paper does, and mark the result as leaked.
        seed: The seed of every random choice.

    Example:
        >>> rows = iotctl.balance_classes("flows.parquet", to=100).to_polars()
        >>> set(rows.filter(split="train")["label"].value_counts()["count"])
        {100}
    """
    check_choice("--method", method, get_args(BalanceMethod))
    check_range("--to", to, 1)
    check_range("-k", k, 1, MAX_NEIGHBOURS)
    check_seed(seed)

    from iotctl.prepare.balance import balance_table

    return balance_table(read_table(table), method, to, k, seed, as_published)


def encode_images(
    table: TableSource,
    *,
    png: PathLike | None = None,
    as_published: bool = False,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Add the column `image`: a quantile-scaled RGB image of each row, for the image models.

    Args:
        table: A labelled table. It is split first if it has no split.
        png: A directory in which to write a grid of each class's first images.
        as_published: Replace the rows with images of 30 rows of one true class, as the paper
            does, and mark the result as leaked.
        seed: The seed of every random choice.

    Example:
        >>> "image" in iotctl.encode_images("flows.parquet").schema
        True
    """
    check_seed(seed)
    grid_directory = None if png is None else to_path(png, "--png")

    from iotctl.prepare.imagify import add_images, build_published_images

    result = (build_published_images if as_published else add_images)(read_table(table), seed)
    if grid_directory:
        from iotctl.prepare.image_grid import write_image_grids

        logger.info(f"wrote {len(write_image_grids(result, grid_directory))} image grids to {png}")
    return result


def _split_definition(definition: str) -> tuple[str, str]:
    """Return the name and the expression of `definition`, which has the form NAME=SQL."""
    name, separator, expression = definition.partition("=")
    if not separator:
        raise UsageError(f"--column takes NAME=SQL, such as 'ratio=a/(b+1)', not {definition!r}")
    return name.strip(), expression.strip()


def _parse_ratios(ratios: str | Sequence[float]) -> tuple[float, float, float]:
    """Return the three numbers of `ratios`, which is a sequence or text such as 80/10/10."""
    is_text = isinstance(ratios, str)
    parts = re.split(r"[/,:\s]+", str(ratios).replace("%", "").strip()) if is_text else ratios
    try:
        train, valid, test = map(float, parts)
    except ValueError:
        raise UsageError(f"--ratios takes three numbers, such as 80/10/10, not {ratios}") from None
    if min(valid, test) < 0 or train <= 0 or not math.isfinite(train + valid + test):
        raise UsageError(f"--ratios {ratios} needs a positive training ratio, and none negative")
    return train, valid, test
