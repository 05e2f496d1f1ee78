"""The `import` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iotctl.api.datasets import DecimalSeparator, import_dataset
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli.options import OutputOptions, Seed, WorkerOptions
from iotctl.io.streams import STDIN


def _list_profile_names() -> list[str]:
    """Return the completions of `--dataset`."""
    from iotctl.datasets.profiles import load_profiles

    return [*sorted(load_profiles()), "none"]


@dataclass(frozen=True)
class ImportFlags:
    """The options of `import_dataset`."""

    dataset: Annotated[
        str | None,
        Option(
            "--dataset",
            metavar="NAME",
            help="Use this profile, or none. Default: detected from the header.",
            autocompletion=_list_profile_names,
        ),
    ] = None
    label: Annotated[
        str | None, Option("--label", metavar="COLUMN", help="The column that holds the classes.")
    ] = None
    label_from_name: Annotated[
        bool, Option("--label-from-name", help="Label each file's rows with the file's name.")
    ] = False
    feature: Annotated[
        list[str] | None,
        Option("--feature", metavar="COLUMN", help="Make this column a feature. Repeatable."),
    ] = None
    context: Annotated[
        list[str] | None,
        Option(
            "--context", metavar="COLUMN", help="Exclude this column from the features. Repeatable."
        ),
    ] = None
    missing: Annotated[
        list[str] | None,
        Option("--missing", metavar="VALUE", help="Read VALUE as a missing value. Repeatable."),
    ] = None
    decimal: Annotated[
        DecimalSeparator | None,
        Option("--decimal", help="The decimal separator, if the file is ambiguous."),
    ] = None
    encoding: Annotated[
        str | None,
        Option("--encoding", metavar="NAME", help="The encoding of text files. Default: UTF-8."),
    ] = None
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Skip and count rows with a wrong field count.")
    ] = False
    drop_duplicates: Annotated[
        bool, Option("--drop-duplicates", help="Drop rows whose features, label and split repeat.")
    ] = False
    sample: Annotated[
        int | None,
        Option(
            "--sample", metavar="N", help="Keep N rows, stratified by class; rare classes keep all."
        ),
    ] = None
    seed: Seed = DEFAULT_SEED


def run_command(
    output_options: OutputOptions,
    flags: ImportFlags,
    workers: WorkerOptions,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="FILE...", help="Files, archives or directories. Default: stdin."),
    ] = None,
) -> None:
    """Read a data set's files as one table.

    Reads CSV, TSV, ARFF, Zeek logs, JSON lines and Parquet, compressed or not. Row counters,
    addresses, ports, times and columns that duplicate the label become context, which models do not
    read.

    Profiles: bot-iot, cic-bccc-nrc-2024, cic-ddos2019, cic-ids2017, cic-iot-diad-2024,
    cic-iot-diad-2024-packets, cicflowmeter, ciciomt2024, ciciot2023, ciciot2023-46,
    cse-cic-ids2018, edge-iiotset, iot-23, iotid20, kdd99, mqttset, n-baiot, netflow-v2, netflow-v3,
    nfdump, nsl-kdd, rt-iot2022, suricata, ton-iot, ton-iot-telemetry, tshark, unsw-nb15,
    unsw-nb15-raw, wustl-ehms, wustl-iiot, x-iiotid, zeek.

    \b
    iotctl label flows.parquet --binary --format csv | iotctl import --sample 1000 -o sample.parquet
    """
    import_dataset(
        inputs or [STDIN],
        dataset=flags.dataset,
        label=flags.label,
        label_from_name=flags.label_from_name,
        feature=flags.feature,
        context=flags.context,
        missing=flags.missing,
        decimal=flags.decimal,
        encoding=flags.encoding,
        skip_bad_rows=flags.skip_bad_rows,
        drop_duplicates=flags.drop_duplicates,
        sample=flags.sample,
        seed=flags.seed,
        jobs=workers.jobs,
        scheduler=workers.scheduler,
        output=output_options.open(),
    )
