"""The options that determine a capture's rows. A model records them, and `detect` reuses them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from iotctl.errors import IotctlError
from iotctl.table.steps.capture import MeterSettingsJson

DEFAULT_DIALECT, V4_DIALECT = "iotctl", "cicflowmeter-v4"
MIN_TIMEOUT_S, MAX_TIMEOUT_S = 0.001, 366 * 86_400
MAX_FLOWS = 50_000_000


@dataclass(frozen=True)
class MeterSettings:
    """The flow meter's options, named as the flags of `extract`. Timeouts are in seconds."""

    dialect: str = DEFAULT_DIALECT
    flow_timeout: float = 120.0
    activity_timeout: float = 5.0
    max_flows: int = 65_536
    tunnels: bool = True

    def __post_init__(self) -> None:
        if self.dialect not in (DEFAULT_DIALECT, V4_DIALECT):
            raise IotctlError(f"the dialect {self.dialect} is not supported; upgrade iotctl")
        for flag, value, minimum, maximum, unit in (
            ("--flow-timeout", self.flow_timeout, MIN_TIMEOUT_S, MAX_TIMEOUT_S, " seconds"),
            ("--activity-timeout", self.activity_timeout, MIN_TIMEOUT_S, MAX_TIMEOUT_S, " seconds"),
            ("--max-flows", self.max_flows, 1, MAX_FLOWS, ""),
        ):
            if not minimum <= value <= maximum:
                raise IotctlError(
                    f"{flag} is {value:,}; it must be {minimum:,} to {maximum:,}{unit}"
                )
        if self.is_v4:  # CICFlowMeter v4 does not decode tunnels
            object.__setattr__(self, "tunnels", False)

    @property
    def is_v4(self) -> bool:
        """Whether the dialect is that of CICFlowMeter v4."""
        return self.dialect == V4_DIALECT

    @property
    def flow_timeout_us(self) -> int:
        """The flow timeout in microseconds."""
        return round(self.flow_timeout * 1e6)

    def to_json(self) -> MeterSettingsJson:
        """Return the form stored in recipes, models and state. Step ids hash its text."""
        return {
            "dialect": self.dialect,
            "flow_timeout": float(self.flow_timeout),
            "activity_timeout": float(self.activity_timeout),
            "max_flows": self.max_flows,
            "tunnels": self.tunnels,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Return the settings that `to_json` stored as `document`."""
        return cls(
            dialect=document["dialect"],
            flow_timeout=document["flow_timeout"],
            activity_timeout=document["activity_timeout"],
            max_flows=document["max_flows"],
            tunnels=document["tunnels"],
        )
