"""The log messages that summarize an import step."""

import logging
from collections.abc import Mapping

from iotctl.datasets.profiles import load_profiles
from iotctl.errors import format_list
from iotctl.table.recipe import Recipe
from iotctl.table.steps.datasets import IMPORT_STEP

logger = logging.getLogger(__name__)


def log_import_summary(recipe: Recipe) -> None:
    """Log what the last import step of `recipe` read, inferred and skipped."""
    params = recipe.get_last_step(IMPORT_STEP).params
    title = f"{load_profiles()[params['dataset']].title}: " if params["dataset"] else ""
    files = f" from {params['files']:,} files" if params["files"] > 1 else ""
    logger.info(f"{title}{params['rows']:,} rows{files}, {len(recipe.features):,} features")
    if params["classes"]:
        logger.info(describe_classes(params["classes"], recipe))
        if unlabelled_count := params["rows"] - sum(params["classes"].values()):
            logger.warning(f"{unlabelled_count:,} rows have no label")
    else:
        logger.info("no labels; give --label COLUMN or --label-from-name, or use iotctl label")
    if renames := params["respelled"]:
        logger.info(format_list(f"renamed class {old} to {new}" for old, new in renames.items()))
    if params["context"]:
        logger.info(_describe_context(params["context"]))
    for name, value in params["strays"].items():
        logger.warning(f"column {name!r} is text because it contains {value!r}; see --missing")
    if params["unread_time"]:
        logger.warning(
            f"column {params['unread_time']!r} was not converted to a timestamp: its values are "
            "ambiguous or invalid; use ISO 8601"
        )
    if skipped_rows := [f"{reason} {count:,}" for reason, count in params["skipped"].items()]:
        logger.info(f"skipped: {format_list(skipped_rows)}")
    if params["passed_over"]:
        logger.info(f"skipped files that are not tables: {format_list(params['passed_over'], 4)}")


def describe_classes(class_counts: Mapping[str, int], recipe: Recipe) -> str:
    """Format `class_counts` in descending order, and name the benign classes of `recipe`."""
    names = sorted(class_counts, key=lambda name: -class_counts[name])
    counts = format_list((f"{name} {class_counts[name]:,}" for name in names), 12)
    benign = format_list(recipe.select_benign(class_counts)) or (
        "none in this table" if recipe.benign else "none known (see iotctl label --benign)"
    )
    return f"{len(names):,} class{'es' * (len(names) != 1)}: {counts}; benign: {benign}"


def _describe_context(reasons: Mapping[str, str]) -> str:
    """Format the context columns in `reasons`, with one line for each reason."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    lines = [f"  {reason}: {format_list(names, 12)}" for reason, names in names_by_reason.items()]
    return "\n".join(["context, not features (import --feature overrides)", *lines])
