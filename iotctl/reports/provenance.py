"""The provenance of a report: input files and hashes, models, seeds and library versions."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from iotctl.errors import format_list
from iotctl.reports.report import Block, Cell, Report, ReportTable
from iotctl.table.recipe import Json, Recipe, Step
from iotctl.table.steps.inference import CLASSIFIER_STEPS
from iotctl.table.steps.models import MODEL_STEPS, get_variant, is_model_step
from iotctl.table.steps.options import get_step_seed
from iotctl.table.steps.reports import REPORT_STEPS
from iotctl.table.versions import get_core_versions

MAX_REPORTED_INPUTS = 40
MAX_REPORTED_NAMES = 30


def list_input_files(recipe: Recipe) -> list[Json]:
    """Return the `name` and hash of each file that `import` or `extract` read for `recipe`."""
    entries: list[Any] = [step.params.get("inputs", ()) for step in recipe.steps]
    return _drop_repeats([file for files in entries for file in files])


def get_classifier_variant(step: Step[Any]) -> str | None:
    """Return the variant of the model behind `step`, or None if a `detect` step has none."""
    return get_variant(step) if is_model_step(step) else step.params.get("variant")


def describe_provenance(recipes: Sequence[Recipe]) -> Json:
    """Return the key `provenance` of a report on the tables that have `recipes`."""
    seeds: dict[str, set[int]] = {}
    for step in (step for recipe in recipes for step in recipe.steps):
        if (
            not any(kind.matches(step) for kind in REPORT_STEPS)
            and (seed := get_step_seed(step)) is not None
        ):
            seeds.setdefault(step.kind, set()).add(seed)
    models = [step for recipe in recipes for step in recipe.find_steps(*MODEL_STEPS)]
    classifiers = [step for recipe in recipes for step in recipe.find_steps(*CLASSIFIER_STEPS)]
    return {
        "inputs": _drop_repeats([file for recipe in recipes for file in list_input_files(recipe)]),
        "models": _drop_repeats(
            [
                {
                    "name": step.params.get("name"),
                    "id": step.id,
                    "variant": get_classifier_variant(step),
                }
                for step in classifiers
            ]
        ),
        "seeds": {kind: sorted(values) for kind, values in seeds.items()},
        "trained_with": _drop_repeats([v for step in models if (v := step.params.get("versions"))]),
        "reported_with": get_core_versions(),
    }


def add_provenance(report: Report, recipes: Sequence[Recipe]) -> Report:
    """Return `report` with the provenance of `recipes` in its metrics, blocks and records."""
    provenance = describe_provenance(recipes)
    return replace(
        report,
        metrics={**report.metrics, "provenance": provenance},
        blocks=[*report.blocks, *_build_blocks(provenance)],
        records=[{**record, "provenance": json.dumps(provenance)} for record in report.records],
    )


def _build_blocks(provenance: Json) -> Iterator[Block]:
    """Yield the tables of `provenance`."""
    inputs, models = provenance["inputs"], provenance["models"]
    rows: list[list[Cell]] = []
    for variant in dict.fromkeys(model["variant"] or "unknown" for model in models):
        names = {m["name"]: None for m in models if (m["variant"] or "unknown") == variant}
        rows.append([f"variant {variant}", format_list(names, MAX_REPORTED_NAMES)])
    for kind, seeds in provenance["seeds"].items():
        rows.append([f"seeds of {kind}", format_list(seeds, MAX_REPORTED_NAMES)])
    rows += [["trained with", _format_versions(v)] for v in provenance["trained_with"]]
    rows.append(["reported with", _format_versions(provenance["reported_with"])])
    if not inputs or len(inputs) > MAX_REPORTED_INPUTS:
        rows.append(
            ["input files", f"{len(inputs):,}; --json lists all" if inputs else "not recorded"]
        )
    yield ReportTable("Provenance", ["item", "value"], rows, on_terminal=False, latex="comment")
    if inputs:
        header = list({key: None for file in inputs for key in file})
        rows = [[file.get(key) for key in header] for file in inputs[:MAX_REPORTED_INPUTS]]
        yield ReportTable("Input files", header, rows, on_terminal=False, latex="comment")


def _format_versions(versions: Json) -> str:
    """Format `versions`, which maps libraries to version numbers."""
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _drop_repeats(records: Sequence[Json]) -> list[Json]:
    """Return the distinct `records`, whose values are hashable, in their order."""
    return list({tuple(record.items()): record for record in records}.values())
