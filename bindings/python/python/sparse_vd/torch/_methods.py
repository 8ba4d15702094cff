"""The dropout family, as choices of one layer."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

from ._defaults import SETTINGS

Estimator = Literal["lrt", "shared", "per-example", "flipout"]
MethodName = Literal[
    "sparse-vd", "dense", "binary-dropout", "gaussian-dropout", "variational-dropout", "mean-field"
]


@dataclass(frozen=True)
class Method:
    """Where a layer's noise comes from, and what holds it in check."""

    name: ClassVar[str]

    def entry(self) -> dict[str, Any]:
        """The method as a model file has it."""
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class SparseVD(Method):
    """A `log_sigma2` for each weight, under a log-uniform prior. It alone prunes."""

    name = "sparse-vd"


@dataclass(frozen=True)
class Dense(Method):
    """Plain weights, with no noise."""

    name = "dense"


@dataclass(frozen=True)
class BinaryDropout(Method):
    """Drops each of the layer's inputs at this rate."""

    name = "binary-dropout"
    rate: float = SETTINGS[name]["rate"]


@dataclass(frozen=True)
class GaussianDropout(Method):
    """Multiplies each of the layer's inputs by N(1, rate / (1 - rate))."""

    name = "gaussian-dropout"
    rate: float = SETTINGS[name]["rate"]


@dataclass(frozen=True)
class VariationalDropout(Method):
    """Learns a `log_alpha`, which counts as at most 0.

    The noise is on each weight (independent, type B) or on each input (correlated, type A).
    """

    name = "variational-dropout"
    noise: Literal["independent", "correlated"] = SETTINGS[name]["noise"]
    alpha: Literal["layer", "unit", "weight"] = SETTINGS[name]["alpha"]
    kl: Literal["cubic", "bound", "molchanov"] = SETTINGS[name]["kl"]


@dataclass(frozen=True)
class MeanField(Method):
    """Scales of softplus(`rho`) and softplus(`bias_rho`), under the prior N(0, prior_scale²)."""

    name = "mean-field"
    prior_scale: float = SETTINGS[name]["prior_scale"]


def method_named(name: str, **settings: Any) -> Method:
    kinds = {kind.name: kind for kind in Method.__subclasses__()}
    if name not in kinds:
        raise ValueError(f"there is no method {name!r}; choose one of {', '.join(kinds)}")
    return kinds[name](**settings)
