"""An alert: the totals of one or more flagged flows of one class, with an example flow."""

from dataclasses import dataclass, field

import polars as pl

from iotctl.capture.protocols import PROTOCOLS_WITH_PORTS
from iotctl.detection.alerts.conventions import MAX_DISTINCT_VALUES
from iotctl.detection.alerts.flows import UNKNOWN, VOLUME_FIELDS, Flow
from iotctl.table.recipe import Json

# Evidence is summed as integers in this unit, so that the order of addition has no effect.
EVIDENCE_UNIT = 1e-6
# An alert counts the nonzero destination ports of these protocols.
PORT_PROTOCOLS = (*PROTOCOLS_WITH_PORTS, UNKNOWN)
_SCALAR_FIELDS = (
    *("id", "incident_id", "start_us", "end_us", "flow_count", "evidence", "majority_lead"),
    *VOLUME_FIELDS,
)
_COUNTER_FIELDS = ("sources", "targets", "ports", "protocols")


@dataclass(slots=True)
class Example:
    """A `flow` that can represent an alert.

    Attributes:
        model_id: The model that flagged the flow.
        reasons: The features that contributed most to the prediction.
        model_input: The flow's row, until `reasons` has been computed from it. Most
            examples are replaced before that is necessary.
    """

    flow: Flow
    model_id: str = ""
    reasons: list[str] = field(default_factory=list)
    model_input: pl.DataFrame | None = None

    def to_json(self) -> Json:
        """Serialize the example, without `model_input`, with the keys of state.json."""
        return {"flow": self.flow._asdict(), "model": self.model_id, "reasons": self.reasons}

    @staticmethod
    def from_json(document: Json) -> Example:
        """Deserialize `document`, the result of `to_json`."""
        return Example(Flow(**document["flow"]), document["model"], document["reasons"])


@dataclass(slots=True)
class Alert:
    """The totals of the flagged flows that one EVE event reports.

    Attributes:
        id: The id of the alert's first flow.
        incident_id: The id of the incident's first alert.
        top_score_example: The flow with the highest score.
        majority_example: A recent flow of the source that leads a Boyer-Moore majority vote.
        majority_lead: The counter of that vote.
        evidence: The sum of the flows' evidence, in EVIDENCE_UNIT.
        sources, targets, ports, protocols: The number of flows for each value.
    """

    id: int
    incident_id: int
    start_us: int
    top_score_example: Example
    majority_example: Example
    end_us: int = 0
    flow_count: int = 0
    evidence: int = 0
    majority_lead: int = 0
    fwd_packets: int = 0
    bwd_packets: int = 0
    fwd_payload_bytes: int = 0
    bwd_payload_bytes: int = 0
    sources: dict[str, int] = field(default_factory=dict)
    targets: dict[str, int] = field(default_factory=dict)
    ports: dict[int, int] = field(default_factory=dict)
    protocols: dict[int, int] = field(default_factory=dict)

    @staticmethod
    def create_empty(first_flow: Flow, incident_id: int | None) -> Alert:
        """Create an alert that starts at `first_flow` and has not counted it yet.

        If `incident_id` is None, the alert is the first of its incident and provides the id.
        """
        flow_id, example = first_flow.id, Example(first_flow)
        return Alert(flow_id, incident_id or flow_id, first_flow.start_us, example, example)

    @staticmethod
    def from_flow(flow: Flow, incident_id: int | None) -> Alert:
        """Create a complete alert on the single `flow`, in the incident `incident_id`."""
        alert = Alert.create_empty(flow, incident_id)
        alert.flow_count, alert.end_us = 1, flow.start_us + flow.duration_us
        for name in VOLUME_FIELDS:
            setattr(alert, name, getattr(flow, name))
        alert.sources[flow.src_ip] = alert.targets[flow.dst_ip] = 1
        alert.protocols[flow.protocol] = 1
        if flow.dst_port and flow.protocol in PORT_PROTOCOLS:
            alert.ports[flow.dst_port] = 1
        return alert

    @property
    def label(self) -> str:
        """The class of the flows."""
        return self.top_score_example.flow.label

    def select_example(self, prefers_top_score: bool) -> Example:
        """Return the flow that the alert names: `majority_example`, unless `prefers_top_score`.

        Even then, the highest score is ignored if another source sent most of the flows and
        its flow has at most half of the packets, so that a false positive is not the attacker.
        """
        flow, leader = self.top_score_example.flow, self.majority_example.flow.src_ip
        is_outlier = (
            flow.src_ip != leader
            and len(self.sources) < MAX_DISTINCT_VALUES
            and 2 * self.sources[leader] > self.flow_count
            and 2 * flow.fwd_packets <= self.fwd_packets
        )
        is_top_score = prefers_top_score and not is_outlier
        return self.top_score_example if is_top_score else self.majority_example

    def to_json(self) -> Json:
        """Serialize the alert with the keys of state.json. A counter becomes a list of pairs."""
        return {
            **{name: getattr(self, name) for name in _SCALAR_FIELDS},
            **{name: list(getattr(self, name).items()) for name in _COUNTER_FIELDS},
            "top_score_example": self.top_score_example.to_json(),
            "majority_example": self.majority_example.to_json(),
        }

    @staticmethod
    def from_json(document: Json) -> Alert:
        """Deserialize `document`, the result of `to_json`."""
        fields: Json = {name: document[name] for name in _SCALAR_FIELDS}
        fields |= {name: dict(document[name]) for name in _COUNTER_FIELDS}
        return Alert(
            top_score_example=Example.from_json(document["top_score_example"]),
            majority_example=Example.from_json(document["majority_example"]),
            **fields,
        )
