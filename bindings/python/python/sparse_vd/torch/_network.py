"""What surrounds the layers of a model that came from a file."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._likelihood import GaussianLikelihood, Head, Likelihood


class Ends(nn.Module):
    """Preprocesses raw examples, and brings a regression's outputs to the targets' units."""

    # The file's own, if the model came from one.
    preprocessing: dict[str, Any] | None = None
    # A Gaussian one is in the targets' units. It is not a submodule, so optimise it by itself.
    likelihood: Likelihood = "categorical"
    # One input's channels, height and width, if the model starts with a convolution.
    input_shape: tuple[int, ...] | None = None

    # What the file said that it was trained on.
    _provenance: dict[str, Any] | None = None

    def set_ends(self, metadata: dict[str, Any]) -> None:
        self.preprocessing = metadata["preprocessing"]
        self._provenance = metadata.get("provenance")
        for name, values in self._affine().items():
            dtype = torch.float64 if name in self._needs_float64() else torch.float32
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)
        given = metadata["likelihood"]
        likelihood = given["type"]
        if likelihood == "gaussian":
            likelihood = GaussianLikelihood(len(given["log_variance"]), learned=given["learned"])
            likelihood.log_variance.data = torch.tensor(given["log_variance"]) + self._log_unit()
        self.__dict__["likelihood"] = likelihood

    def ends(self, likelihood: Likelihood | None = None) -> dict[str, Any]:
        """The metadata for a file."""
        likelihood = likelihood or self.likelihood
        entry = Head.of(likelihood).entry
        if isinstance(likelihood, GaussianLikelihood):
            entry["log_variance"] = (likelihood.log_variance - self._log_unit()).tolist()
        return {
            "preprocessing": self.preprocessing,
            "likelihood": entry,
            "provenance": self._provenance,
        }

    def _affine(self) -> dict[str, Any]:
        if self.preprocessing is None:
            return {}
        offset = self.preprocessing["offset"]
        if remainder := self.preprocessing.get("remainder"):
            rounded = torch.tensor(offset, dtype=torch.float32).double()
            offset = (rounded + torch.tensor(remainder, dtype=torch.float64)).tolist()
        scale = self.preprocessing["scale"]
        return {"offset": offset, "scale": scale} | self.preprocessing.get("targets", {})

    def _needs_float64(self) -> list[str]:
        """The buffers for inputs or targets, such as timestamps, that float32 would blur."""
        preprocessing = self.preprocessing or {}
        origin = preprocessing.get("columns", {}).get("values", {}).get("origin")
        return ["offset"] * ("remainder" in preprocessing) + ["mean"] * bool(origin)

    def _log_unit(self) -> float:
        return 2 * math.log(self._affine().get("deviation", 1.0))

    def _before(self, x: Tensor) -> Tensor:
        if self.preprocessing is not None:
            x = ((x.flatten(1) if x.dim() > 1 else x) - self.offset) * self.scale
            x = x.float() if self._needs_float64() else x
        return x if self.input_shape is None else x.reshape(len(x), *self.input_shape)

    def _after(self, y: Tensor) -> Tensor:
        scaled = self.preprocessing is not None and "targets" in self.preprocessing
        return y * self.deviation + self.mean if scaled else y


class Network(Ends, nn.Sequential):
    """A loaded model: a `torch.nn.Sequential` that takes raw examples, as the command line does."""

    # Of its parameters as they were loaded.
    _fingerprint: list[float] | None = None

    def fingerprint(self) -> list[float]:
        return [
            float(tensor.detach().cpu().double().square().sum()) for tensor in self.parameters()
        ]

    def ends(self, likelihood: Likelihood | None = None) -> dict[str, Any]:
        """Further training may have seen any rows, so it voids the record of them."""
        is_unchanged = self.fingerprint() == self._fingerprint
        return super().ends(likelihood) | ({} if is_unchanged else {"provenance": None})

    def forward(self, input: Tensor) -> Tensor:
        return self._after(super().forward(self._before(input)))
