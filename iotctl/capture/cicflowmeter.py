"""Write rows of the v4 dialect in the CSV format of CICFlowMeter v4."""

from collections.abc import Callable, Iterable

import polars as pl

from iotctl.capture.columns import FROM_CICFLOWMETER
from iotctl.table.output import Output
from iotctl.table.recipe import Recipe

_FLOW_ID_COLUMNS = ("src_ip", "dst_ip", "src_port", "dst_port", "protocol")
_LEADING_V4_COLUMNS = ("Src IP", "Src Port", "Dst IP", "Dst Port", "Protocol", "Timestamp")
_RATE_COLUMNS = ("payload_bytes_per_s", "packets_per_s")


class V4CsvOutput(Output):
    """A CSV output that has v4's 84 columns instead of iotctl's."""

    def write_batches(self, batches: Iterable[pl.DataFrame], recipe: Callable[[], Recipe]) -> None:
        """Convert and write `batches`, then call `recipe`."""
        super().write_batches(map(_convert_to_v4, batches), recipe)


def _convert_to_v4(batch: pl.DataFrame) -> pl.DataFrame:
    """Return the flows of `batch` with v4's column names, order and value formats."""
    v4_names = dict.fromkeys([*_LEADING_V4_COLUMNS, *FROM_CICFLOWMETER])
    return batch.with_columns(
        pl.col("timestamp").dt.strftime("%d/%m/%Y %I:%M:%S %p"),
        pl.col(_RATE_COLUMNS).cast(pl.String).str.replace("inf", "Infinity"),  # as Java writes it
    ).select(
        pl.concat_str(_FLOW_ID_COLUMNS, separator="-").alias("Flow ID"),
        *(pl.col(FROM_CICFLOWMETER[name]).alias(name) for name in v4_names),
        pl.lit("NeedManualLabel").alias("Label"),
    )
