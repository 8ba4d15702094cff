"""The one likelihood that has parameters. The others are torch's own losses."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class GaussianLikelihood(nn.Module):
    """Normal targets, with a variance for each output. `scale` is the deviation to start from."""

    def __init__(self, outputs: int, scale: float = 1.0, learned: bool = True) -> None:
        super().__init__()
        self.log_variance = nn.Parameter(torch.full((outputs,), 2 * math.log(scale)), learned)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of an example, averaged over the batch."""
        if outputs.shape != targets.shape:
            raise ValueError(
                f"the outputs are {list(outputs.shape)}, but the targets {list(targets.shape)}"
            )
        variance = self.log_variance.exp().expand_as(outputs)
        nll = functional.gaussian_nll_loss(outputs, targets, variance, full=True, eps=1e-30)
        return nll * len(self.log_variance)
