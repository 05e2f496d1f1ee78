"""IoT intrusion detection, from a packet capture or a data set to a model for a Raspberry Pi.

The names in `__all__` are the public API. Each is imported on first use, so importing this
package loads no other library.
"""

from importlib import import_module

__version__ = "0.2.0"

TYPE_CHECKING = False  # importing it from `typing` would triple the import time
if TYPE_CHECKING:
    from iotctl.api.alerts import summarize_alerts as summarize_alerts
    from iotctl.api.capture import extract_flows as extract_flows
    from iotctl.api.datasets import import_dataset as import_dataset
    from iotctl.api.datasets import label_rows as label_rows
    from iotctl.api.detection import DetectionResult as DetectionResult
    from iotctl.api.detection import detect_attacks as detect_attacks
    from iotctl.api.evaluation import audit_table as audit_table
    from iotctl.api.evaluation import evaluate_model as evaluate_model
    from iotctl.api.evaluation import explain_model as explain_model
    from iotctl.api.inference import calibrate_model as calibrate_model
    from iotctl.api.inference import export_model as export_model
    from iotctl.api.inference import load_detector as load_detector
    from iotctl.api.inference import profile_model as profile_model
    from iotctl.api.models import add_predictions as add_predictions
    from iotctl.api.models import combine_models as combine_models
    from iotctl.api.models import register_model as register_model
    from iotctl.api.models import train_models as train_models
    from iotctl.api.prepare import balance_classes as balance_classes
    from iotctl.api.prepare import derive_features as derive_features
    from iotctl.api.prepare import encode_images as encode_images
    from iotctl.api.prepare import filter_tcp as filter_tcp
    from iotctl.api.prepare import impute_missing as impute_missing
    from iotctl.api.prepare import select_features as select_features
    from iotctl.api.prepare import split_rows as split_rows
    from iotctl.api.reporting import ReportResult as ReportResult
    from iotctl.api.simulation import simulate_traffic as simulate_traffic
    from iotctl.api.tables import read_table as read_table
    from iotctl.api.tables import write_table as write_table
    from iotctl.errors import IotctlError as IotctlError
    from iotctl.errors import RequirementError as RequirementError
    from iotctl.table.table import Table as Table

_NAMES_BY_MODULE = {
    "api.alerts": ("summarize_alerts",),
    "api.capture": ("extract_flows",),
    "api.datasets": ("import_dataset", "label_rows"),
    "api.detection": ("DetectionResult", "detect_attacks"),
    "api.evaluation": ("audit_table", "evaluate_model", "explain_model"),
    "api.inference": ("calibrate_model", "export_model", "load_detector", "profile_model"),
    "api.models": ("add_predictions", "combine_models", "register_model", "train_models"),
    "api.prepare": (
        *("balance_classes", "derive_features", "encode_images", "filter_tcp"),
        *("impute_missing", "select_features", "split_rows"),
    ),
    "api.reporting": ("ReportResult",),
    "api.simulation": ("simulate_traffic",),
    "api.tables": ("read_table", "write_table"),
    "errors": ("IotctlError", "RequirementError"),
    "table.table": ("Table",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)

if not TYPE_CHECKING:  # a visible `__getattr__` would make type checkers accept every name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'iotctl' has no attribute {name!r}")
        return getattr(import_module(f"iotctl.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
