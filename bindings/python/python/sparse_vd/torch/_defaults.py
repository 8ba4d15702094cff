"""The library's defaults and limits, which are written once, in Rust."""

import json
from typing import Any

from sparse_vd import _native

_DEFAULTS = json.loads(_native.defaults())

METHOD: str = _DEFAULTS["method"]
ESTIMATOR: Any = _DEFAULTS["estimator"]
THRESHOLD: float = _DEFAULTS["pruning"]["threshold"]
MASK_IN_TRAINING: bool = _DEFAULTS["pruning"]["in_training"]
# No weight but a zero reaches this log alpha.
NO_PRUNING: float = _DEFAULTS["threshold_limit"]
# The least spread that a model file takes.
LEAST_SPREAD: float = -_DEFAULTS["spread_limit"]
# Each method's settings, by its name.
SETTINGS: dict[str, dict[str, Any]] = {method["name"]: method for method in _DEFAULTS["methods"]}
MAX_SAMPLES: int = _DEFAULTS["sample_limit"]
# How many thresholds one pass over the weights tries.
THRESHOLDS_AT_ONCE: int = _DEFAULTS["thresholds_at_once"]
# For taking a trained model to a sparsity: `kl_weight`, `spread` and `spread_rate`.
FINE_TUNING: dict[str, float] = _DEFAULTS["fine_tuning"]
