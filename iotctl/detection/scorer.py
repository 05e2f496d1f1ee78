"""Score flows with a detector, apply allow rules, and count the results."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from iotctl.capture.dataframe import SCHEMA
from iotctl.detection.alerts.classes import ARP_CONFLICT_MAC, UNSOLICITED_SYN_ACK, correct_classes
from iotctl.detection.alerts.flows import FLOW_COLUMNS
from iotctl.detection.counts import Counts
from iotctl.inference.detector import Detector
from iotctl.inference.drift import Drift
from iotctl.table.recipe import Recipe
from iotctl.table.roles import ALLOWED, PREDICTION
from iotctl.table.steps.inference import DETECT_STEP, DetectParams
from iotctl.table.steps.models import get_variant

if TYPE_CHECKING:
    from iotctl.detection.allow_list import AllowList

MAX_DRIFT_SAMPLE_ROWS = 2048  # for each batch


class ScoredRows(NamedTuple):
    """The result of scoring a batch.

    Attributes:
        rows: The batch with `prediction` and `score`, and `allowed` if there are allow rules.
        classified: The same, with the class that an alert reports as `prediction`.
        is_flagged: The mask of the rows that are attacks and match no allow rule.
    """

    rows: pl.DataFrame
    classified: pl.DataFrame
    is_flagged: pl.Series


@dataclass
class FlowScorer:
    """A detector with its allow rules and counters. `drift` is None unless it is tracked."""

    detector: Detector
    allow_list: AllowList | None
    drift: Drift | None
    counts: Counts = field(default_factory=Counts)

    def list_alert_columns(self) -> list[str]:
        """Return the columns of the flow meter that the model, the allow rules and alerts read."""
        rule_columns = self.allow_list.rule_set.select_columns(SCHEMA) if self.allow_list else []
        names = [*self.detector.columns, *rule_columns, *FLOW_COLUMNS]
        return list(dict.fromkeys([*names, ARP_CONFLICT_MAC, UNSOLICITED_SYN_ACK, "end_reason"]))

    def score_rows(self, rows: pl.DataFrame) -> ScoredRows:
        """Score `rows`, and update the counters and the drift."""
        scored = self._score_rows(rows, self.counts)
        predictions = scored.rows[PREDICTION]
        flagged_counts = predictions.filter(scored.is_flagged).value_counts().sort(PREDICTION)
        self.counts.flagged.update(dict(flagged_counts.iter_rows()))
        self.counts.totals.update(flows=len(rows), unscored_flows=predictions.null_count())
        if self.drift:
            indices = predictions.is_not_null().arg_true()
            sample = rows[indices.gather_every(1 + len(indices) // MAX_DRIFT_SAMPLE_ROWS)]
            self.drift.observe(self.detector.build_matrix(sample), len(indices))
        return scored

    def score_without_counting(self, rows: pl.DataFrame) -> ScoredRows:
        """Score `rows`, which are open flows that will be scored again."""
        return self._score_rows(rows, Counts())

    def compute_drift(self) -> dict[str, float]:
        """Return each feature's distance from the baseline; empty if there are too few flows."""
        distances = self.drift.compute_distances() if self.drift else []
        return dict(zip(self.detector.manifest.features, distances, strict=False))

    def add_detect_step(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with a step that records the model and the row counts."""
        manifest = self.detector.manifest
        params = DetectParams(
            model=manifest.id,
            name=manifest.recipe.final_model.params["name"],
            classes=manifest.classes,
            benign=manifest.benign,
            threshold=manifest.threshold,
            rows=self.counts.totals["flows"],
            unscored=self.counts.totals["unscored_flows"],
            variant=get_variant(manifest.recipe.final_model),
        )
        if manifest.rule.uses_argmax:
            params["argmax"] = True
        return recipe.add_step(DETECT_STEP, params, inputs=self.detector.columns)

    def _score_rows(self, rows: pl.DataFrame, counts: Counts) -> ScoredRows:
        """Score `rows`, and add the attacks that match an allow rule to `counts`."""
        scored = rows.with_columns(self.detector.predict_rows(rows).get_columns())
        benign_classes = pl.Series(self.detector.manifest.benign, dtype=pl.String).implode()
        is_attack = (~scored[PREDICTION].is_in(benign_classes)).fill_null(False)
        classified = scored
        if is_attack.any():
            classified = scored.with_columns(correct_classes(scored, self.detector))
        if not self.allow_list:
            return ScoredRows(scored, classified, is_attack)
        rule_keys = self.allow_list.match_rules(classified)
        allowed_keys = rule_keys.filter(is_attack).drop_nulls()
        counts.allowed.update(dict(allowed_keys.value_counts().sort(rule_keys.name).iter_rows()))
        counts.totals.update(allowed_flows=len(allowed_keys))
        is_allowed = rule_keys.is_not_null().alias(ALLOWED)
        return ScoredRows(scored.with_columns(is_allowed), classified, is_attack & ~is_allowed)
