"""The steps that `import`, `label` and the concatenation of tables record."""

from typing import NotRequired, TypedDict

from iotctl.table.steps.kind import InputFileJson, NoReplay, StepKind


class ImportSettingsJson(TypedDict, total=False):
    """The flags of `import`. A model file holds only some of them."""

    dataset: str | None
    label: str | None
    label_from_name: bool
    feature: list[str]
    context: list[str]
    missing: list[str]
    decimal: str | None
    skip_bad_rows: bool
    drop_duplicates: bool
    sample: int | None
    encoding: str  # present only if it was given


class ImportParams(TypedDict, total=False):
    """The options and results of `import`.

    A Parquet table without a recipe gets only `dataset`, `rows`, `label` and `context`.
    """

    dataset: str | None
    settings: ImportSettingsJson
    files: int
    inputs: list[InputFileJson]
    rows: int
    label: str | None
    kept_labels: bool  # whether the labels come from the parent steps
    classes: dict[str, int]
    respelled: dict[str, str]  # the canonical name of each case variant of a class
    context: dict[str, str]  # the reason why each context column is not a feature
    strays: dict[str, str]  # a non-numeric value of each partly numeric text feature
    unread_time: str | None  # a time column that was not converted to `timestamp`
    skipped: dict[str, int]  # the number of omitted rows, by reason
    passed_over: list[str]  # the names of skipped files
    # Present only if the rows were deduplicated or sampled. `settings` always has the first two.
    drop_duplicates: bool
    sample: int | None
    seed: int


class LabelSettingsJson(TypedDict):
    """The flags of `label` that `split --test` repeats on a test set."""

    group: str | None
    drop: list[str]
    benign: list[str]
    binary: bool


class RuleCountJson(TypedDict):
    """The number of `rows` that the rule on `line` assigned to the class `label`."""

    line: int
    label: str
    rows: int


# The keys of `LabelParams` that describe `--as` or `--rules`.
LabelSourceJson = TypedDict(
    "LabelSourceJson",
    {"as": str, "rules": list[RuleCountJson], "unmatched": int, "kept": int},
    total=False,
)
LabelParams = TypedDict(
    "LabelParams",
    {
        "as": NotRequired[str],
        "rules": NotRequired[list[RuleCountJson]],
        "unmatched": NotRequired[int],
        "kept": NotRequired[int],  # the unmatched rows that kept an earlier label
        "settings": LabelSettingsJson,
        "map": dict[str, str],  # the content of the `--map` file
        "renamed": dict[str, str],  # the final name of each class that changed
        "dropped": dict[str, int],
        "classes": dict[str, int],
        "unlabelled": int,
    },
)


class ConcatenateParams(TypedDict):
    """`rows` holds the row count of each concatenated table."""

    rows: list[int]


IMPORT_STEP = StepKind[ImportParams](
    "import",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("settings",),
    # `detect` parses data-set files with the same settings as the training files.
    exported_keys=(
        *("dataset", "files", "rows", "kept_labels", "label"),
        *("settings.dataset", "settings.missing", "settings.decimal"),
    ),
)
LABEL_STEP = StepKind[LabelParams](
    "label",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("as", "settings", "map"),
    exported_keys=("unmatched", "unlabelled"),
)
CONCATENATE_STEP = StepKind[ConcatenateParams]("concatenate", NoReplay.NOT_A_TRANSFORM)
