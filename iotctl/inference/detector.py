"""Run an exported model: replay its recipe on raw rows, then evaluate its graph."""

from pathlib import Path

import numpy as np
import polars as pl

from iotctl.errors import IotctlError, UsageError
from iotctl.inference.compiled_trees import build_graph_function
from iotctl.inference.model_file import (
    Manifest,
    create_invalid_model_error,
    detect_model_format,
    read_manifest,
    read_model_bytes,
)
from iotctl.inference.onnx import load_onnx_graph
from iotctl.inference.replay import RecipeReplayer, require_columns
from iotctl.io.streams import get_display_name
from iotctl.models.base import Predict, limit_batch_size
from iotctl.table.matrix import Floats, apply_to_unique_rows, to_matrix
from iotctl.workers import count_usable_cores

GRAPH_BATCH_ROWS = 4096


class Detector:
    """An exported model that is ready to score rows. `predict` is its public method.

    Attributes:
        manifest: The metadata of the model file.
        run_graph: Maps a float32 matrix of `manifest.features` to class probabilities.
        columns: The raw columns that the graph and the replayed steps read.
    """

    def __init__(self, manifest: Manifest, run_graph: Predict) -> None:
        """Raise `IotctlError` if the recipe in `manifest` cannot be replayed."""
        self.manifest = manifest
        self.run_graph = run_graph
        self._replayer = RecipeReplayer(manifest.recipe)
        self.columns = self._replayer.list_raw_columns(manifest.features)
        self._raw_features = [name for name in self.columns if name in manifest.features]

    @staticmethod
    def load(path: Path, threads: int | None = None) -> Detector:
        """Load the model file at `path`. `threads` is as in `from_bytes`."""
        return Detector.from_bytes(read_model_bytes(path), get_display_name(path), threads)

    @staticmethod
    def from_bytes(
        content: bytes, origin: str, threads: int | None = None, manifest: Manifest | None = None
    ) -> Detector:
        """Load a model file from memory.

        Args:
            content: The file's bytes.
            origin: The name of the file in errors.
            threads: The number of threads that evaluate the graph. Default: one per usable core.
            manifest: The manifest of a graph that has no embedded one yet.
        """
        # By default onnxruntime pins a thread to every core, ignoring the CPU affinity mask.
        threads = threads or count_usable_cores()
        # Read the manifest first, so that no runtime opens a corrupt or foreign file.
        manifest = manifest or read_manifest(content, origin)

        def load_graph() -> Predict:
            return limit_batch_size(_load_graph(content, origin, threads), manifest.facts["flops"])

        try:
            run_graph = build_graph_function(
                manifest.tree_arrays, len(manifest.features), threads, load_graph
            )
        except (ValueError, LookupError, TypeError) as error:
            raise create_invalid_model_error(origin) from error
        return Detector(manifest, run_graph)

    def predict(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with the columns `prediction` and `score` added or replaced.

        `frame` holds raw feature columns, as `extract_flows` or `import_dataset` returns them.
        Both results are null in rows that a filter of the recipe excludes.
        """
        if not isinstance(frame, pl.DataFrame):
            raise UsageError(
                f"frame has the type {type(frame).__name__}; pass a polars.DataFrame, "
                "such as table.to_polars()"
            )
        return frame.with_columns(self.predict_rows(frame))

    def predict_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return only the two columns that `predict` adds to `frame`."""
        is_scorable = self.find_scorable_rows(frame)
        matrix = self.build_matrix(frame if is_scorable.all() else frame.filter(is_scorable))
        predictions = self.manifest.rule.build_predictions(self.predict_probabilities(matrix))
        if is_scorable.all():
            return predictions
        indices = (is_scorable.cum_sum().cast(pl.Int64) - 1).set(~is_scorable, None)
        return predictions.select(pl.all().gather(indices))

    def find_scorable_rows(self, frame: pl.DataFrame) -> pl.Series:
        """Return the mask of the rows of `frame` that pass the recipe's row filters."""
        require_columns(frame, self._raw_features)
        return self._replayer.find_kept_rows(frame)

    def build_matrix(self, frame: pl.DataFrame) -> Floats:
        """Return the graph's input for every row of `frame`, with missing values imputed."""
        features = self.manifest.features
        frame = self._replayer.add_derived_columns(frame)
        require_columns(frame, features)
        vocabulary = {name: list(codes) for name, codes in self.manifest.codes.items()}
        matrix = to_matrix([frame[name] for name in features], vocabulary)
        indices_by_imputers: dict[tuple[str, ...], list[int]] = {}
        for index, step_ids in enumerate(self.manifest.imputer_ids):
            if step_ids and features[index] not in vocabulary:
                indices_by_imputers.setdefault(tuple(step_ids), []).append(index)
        for imputer_ids, indices in indices_by_imputers.items():
            # An imputer's other inputs are required only if a feature has a missing value.
            incomplete_rows = np.flatnonzero(np.isnan(matrix[:, indices]).any(axis=1))
            if len(incomplete_rows):
                imputed = self._replayer.impute_rows(frame[incomplete_rows], imputer_ids)
                columns = [imputed[features[index]] for index in indices]
                matrix[incomplete_rows[:, None], indices] = to_matrix(columns, {})
        return matrix

    def predict_probabilities(self, matrix: Floats) -> Floats:
        """Return the class probabilities of each row of `matrix`, from `build_matrix`."""
        if not len(matrix):
            return np.empty((0, len(self.manifest.classes)), np.float32)
        probabilities = apply_to_unique_rows(self.run_graph, matrix, GRAPH_BATCH_ROWS)
        if not np.isfinite(probabilities).all():  # NaN exceeds no threshold, so it would be benign
            raise IotctlError(
                "the model gives NaN scores, so its file is corrupt; copy or export it again"
            )
        return probabilities


def _load_graph(content: bytes, origin: str, threads: int) -> Predict:
    """Return the graph of the file `content`, named `origin`, as a function that uses `threads`."""
    if detect_model_format(content, origin) == "onnx":
        return load_onnx_graph(content, origin, threads)
    from iotctl.inference.torchscript import load_torchscript_graph

    return load_torchscript_graph(content, origin, threads)
