"""The model file: a TorchScript or ONNX graph with an embedded manifest and recipe.

This module imports neither torch nor onnx, and runs none of the code in a model file.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import safetensors.numpy
from safetensors import SafetensorError

from iotctl.errors import IotctlError
from iotctl.inference.containers import OnnxContainer, ZipContainer
from iotctl.io.compression import open_decompressed
from iotctl.io.formats import (
    HEADER_BYTES,
    MODEL_FORMATS,
    FileFormat,
    classify_header,
    detect_format,
)
from iotctl.io.streams import get_display_name, is_regular_file
from iotctl.models.decision import DecisionRule
from iotctl.table.recipe import Arrays, Json, Recipe, check_version, to_json_value
from iotctl.table.steps.capture import MeterSettingsJson

FORMAT_VERSION = 2
MANIFEST_NAME = "iotctl.json"
ARRAYS_NAME = "iotctl.safetensors"
TREES_NAME = "iotctl.trees"
CHECKSUM_NAME = "iotctl.sha256"

type Container = OnnxContainer | ZipContainer
type ModelFormat = Literal["torchscript", "onnx"]


@dataclass(frozen=True)
class Manifest:
    """The metadata that is needed to run a graph and to interpret its output.

    Attributes:
        id: A digest of the model and its quantization. Calibration does not change it.
        features: The graph's input columns, in order. A column occurs twice if two members of
            an ensemble had it imputed differently.
        imputer_ids: For each feature, the ids of the imputer steps that apply to it, in order.
        codes: For each text feature, the integer code of each known value.
        classes: The graph's output columns, in order.
        benign: The classes that are not attacks.
        threshold: The score above which a row is predicted to be an attack.
        fpr: The false positive rate that `threshold` was chosen for, or None.
        extract: The flow meter's settings, or None if the training rows came from elsewhere.
        baseline: The distribution of benign rows; see `drift.compute_baseline`.
        facts: The sizes, operation count and agreement that `export` measured.
        recipe: The model's steps, without private values; see `export.redaction`.
        uses_argmax: Whether the most probable class is predicted, whatever `threshold` is.
        evidence: For each attack class, the evidence that opens an incident. It may be empty.
        tree_arrays: The graph's boosted trees, for the compiled scorer; see `compiled_trees`.
        version: The format of the file that this manifest was read from.
    """

    id: str
    features: list[str]
    imputer_ids: list[list[str]]
    codes: dict[str, dict[str, int]]
    classes: list[str]
    benign: list[str]
    threshold: float
    fpr: float | None
    extract: MeterSettingsJson | None
    baseline: Json
    facts: Json
    recipe: Recipe
    uses_argmax: bool = False
    evidence: dict[str, float] = field(default_factory=dict)
    tree_arrays: Arrays = field(default_factory=dict)
    version: int = FORMAT_VERSION

    @property
    def rule(self) -> DecisionRule:
        """The rule that converts the graph's probabilities to predictions."""
        return DecisionRule(self.classes, self.benign, self.threshold, self.uses_argmax)

    def to_json(self) -> Json:
        """Return the content of iotctl.json."""
        return to_json_value(
            {
                "version": self.version,
                "id": self.id,
                "features": self.features,
                "prepared_by": self.imputer_ids,
                "codes": self.codes,
                "classes": self.classes,
                "benign": self.benign,
                "threshold": self.threshold,
                "fpr": self.fpr,
                "argmax": self.uses_argmax,
                "evidence": self.evidence,
                "extract": self.extract,
                "baseline": self.baseline,
                "facts": self.facts,
                "recipe": self.recipe.to_json(),
            }
        )

    def to_entries(self) -> dict[str, str]:
        """Return the text entries that a model file embeds, by name, in the current format."""
        arrays = self.tree_arrays
        packed_trees = zlib.compress(safetensors.numpy.save(arrays)) if arrays else b""
        return {
            MANIFEST_NAME: json.dumps(replace(self, version=FORMAT_VERSION).to_json()),
            ARRAYS_NAME: base64.b64encode(self.recipe.pack_arrays()).decode(),
            TREES_NAME: base64.b64encode(packed_trees).decode(),
        }

    @staticmethod
    def from_entries(document: Json, entries: Mapping[str, str], origin: str) -> Manifest:
        """Parse the `entries` of `to_entries`, whose iotctl.json is `document`.

        Format 1 has no `argmax`, `evidence` or tree arrays. `origin` names the file in errors.
        """
        packed_trees = base64.b64decode(entries.get(TREES_NAME, ""))
        return Manifest(
            id=document["id"],
            features=document["features"],
            imputer_ids=document["prepared_by"],
            codes=document["codes"],
            classes=document["classes"],
            benign=document["benign"],
            threshold=document["threshold"],
            fpr=document["fpr"],
            extract=document["extract"],
            baseline=document["baseline"],
            facts=document["facts"],
            recipe=Recipe.from_json(
                document["recipe"], base64.b64decode(entries[ARRAYS_NAME]), origin
            ),
            uses_argmax=document.get("argmax", False),
            evidence=document.get("evidence", {}),
            tree_arrays=safetensors.numpy.load(zlib.decompress(packed_trees))
            if packed_trees
            else {},
            version=document["version"],
        )


def create_invalid_model_error(origin: str) -> IotctlError:
    """Return the error for a file, named `origin`, that cannot be read as a model."""
    return IotctlError(f"{origin} is not a model from iotctl export, or it is corrupt")


def is_model_file(path: Path) -> bool:
    """Return whether `path` is a regular file that starts like a model file."""
    return is_regular_file(path) and detect_format(path) in MODEL_FORMATS


def detect_model_format(content: bytes, origin: str = "the model") -> ModelFormat:
    """Return the format of the model file `content`. `origin` names the file in errors."""
    if (file_format := classify_header(content)) not in MODEL_FORMATS:
        raise create_invalid_model_error(origin)
    return "onnx" if file_format == FileFormat.ONNX else "torchscript"


def read_model_bytes(path: Path) -> bytes:
    """Return the decompressed content of the model file at `path`, which may be `STDIN`."""
    with open_decompressed(path) as file:
        header = file.read(HEADER_BYTES)
        detect_model_format(header, get_display_name(path))  # before reading a large capture
        return header + file.read()


def read_model_file(path: Path) -> Manifest:
    """Return the manifest of the model file at `path`."""
    return read_manifest(read_model_bytes(path), get_display_name(path))


def read_manifest(content: bytes, origin: str) -> Manifest:
    """Verify the model file `content`, and return its manifest. `origin` names it in errors."""
    container = _parse_container(content, origin)
    entries = container.entries
    try:
        document = json.loads(entries[MANIFEST_NAME])
        check_version(document["version"], FORMAT_VERSION, origin)
        has_checksum = document["version"] > 1 or CHECKSUM_NAME in entries
        if has_checksum and entries[CHECKSUM_NAME] != _compute_checksum(container, entries):
            raise IotctlError(
                f"{origin} is corrupt: its content does not match its checksum; "
                "copy or export it again"
            )
        return Manifest.from_entries(document, entries, origin)
    except (ValueError, KeyError, TypeError, SafetensorError, zlib.error) as error:
        raise create_invalid_model_error(origin) from error


def embed_manifest(content: bytes, manifest: Manifest) -> bytes:
    """Return the graph file `content` with `manifest` in place of any that it has."""
    container, entries = _parse_container(content, "the model"), manifest.to_entries()
    return container.serialize(entries | {CHECKSUM_NAME: _compute_checksum(container, entries)})


def _parse_container(content: bytes, origin: str) -> Container:
    """Split the model file `content`, named `origin`, into its graph and its entries."""
    is_onnx = detect_model_format(content, origin) == "onnx"
    try:
        return OnnxContainer.parse(content) if is_onnx else ZipContainer.parse(content)
    except ValueError as error:
        raise create_invalid_model_error(origin) from error


def _compute_checksum(container: Container, entries: Mapping[str, str]) -> str:
    """Return the SHA-256 digest of the graph in `container` and of the manifest's `entries`."""
    digest = hashlib.sha256()
    for data in container.iter_graph_bytes():
        digest.update(data)
    for name in (MANIFEST_NAME, ARRAYS_NAME, TREES_NAME):
        digest.update(entries[name].encode())
    return digest.hexdigest()
