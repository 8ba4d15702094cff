"""Our step as a PyTorch user takes it, if the package is installed."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import nn
from torch.nn import functional
from torch_steps import Problem, captured

import sparse_vd.torch as svd


def model_of(problem: Problem) -> nn.Sequential:
    modules: list[nn.Module] = []
    estimator: Literal["per-example", "lrt"] = "per-example" if problem.per_example else "lrt"
    for index in range(0, len(problem.parameters), 3):
        theta, log_sigma2, bias = problem.parameters[index : index + 3]
        if theta.dim() == 4:
            layer = svd.Conv2d(theta.shape[1], len(theta), theta.shape[2:], estimator=estimator)
            modules += [layer, nn.MaxPool2d(2), nn.ReLU()]
        else:
            layer = svd.Linear(theta.shape[1], len(theta), estimator=estimator)
            modules += [nn.Flatten()] * (problem.x.dim() == 4) + [layer, nn.ReLU()]
        layer.load_state_dict({"weight": theta, "log_sigma2": log_sigma2, "bias": bias})
    return nn.Sequential(*modules[:-1]).to(problem.x.device)


def stepper(problem: Problem, kl_in_loss: bool) -> Callable[[], object]:
    """The KL's gradient comes from `svd.kl` in the loss, or else from `svd.Adam` itself."""
    model, x = model_of(problem), problem.x.clone().requires_grad_(problem.wants_dx)
    adam = svd.Adam(
        model, problem.learning_rate, kl_weight=0.0 if kl_in_loss else problem.kl_weight
    )

    def step() -> None:
        adam.zero_grad()
        x.grad, y = None, model(x).float()
        if problem.targets.is_floating_point():
            loss = functional.mse_loss(y, problem.targets, reduction="sum") / (2 * len(y))
        else:
            loss = functional.cross_entropy(y, problem.targets)
        torch.autograd.backward(loss + problem.kl_weight * svd.kl(model) if kl_in_loss else loss)
        adam.step()

    return captured(step) if x.is_cuda else step
