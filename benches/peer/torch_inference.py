"""Inference on a perceptron of ReLUs in PyTorch, written for speed."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_model import THRESHOLD

Layers = list[tuple[Tensor, Tensor]]


def masked(layer: Any) -> Tensor:
    return layer.weight * (layer.weight.square() > layer.log_sigma2.exp() * math.exp(-THRESHOLD))


def compacted(layers: Layers) -> tuple[Tensor, Layers]:
    """The live inputs, and the layers without their dead or constant units."""
    layers = list(layers)
    for index in range(1, len(layers)):
        (before, constants), (w, bias) = layers[index - 1 : index + 1]
        alive = before.any(1)
        layers[index] = w * alive, bias + w @ (constants.relu() * ~alive)
    live = torch.arange(len(layers[-1][1]), device=layers[-1][1].device)
    for index, (w, bias) in reversed(list(enumerate(layers))):
        used = w[live].any(0).nonzero()[:, 0]
        layers[index], live = (w[live][:, used], bias[live]), used
    return live, layers


def dense(layers: Layers, inputs: Tensor | None, x: Tensor) -> Tensor:
    x = x if inputs is None else x.index_select(1, inputs)
    for w, bias in layers[:-1]:
        x = torch.addmm(bias, x, w).relu_()
    return torch.addmm(layers[-1][1], x, layers[-1][0])


def sparse(layers: Layers, inputs: Tensor | None, x: Tensor) -> Tensor:
    x = x.T.contiguous() if inputs is None else x.T.index_select(0, inputs)
    for w, bias in layers[:-1]:
        x = torch.addmm(bias, w, x).relu_()
    return torch.addmm(layers[-1][1], layers[-1][0], x).T


def csr(w: Tensor) -> Tensor:
    wide = w.to_sparse_csr()
    return torch.sparse_csr_tensor(
        wide.crow_indices().int(), wide.col_indices().int(), wide.values(), w.shape
    )


def pruned_forms(
    modules: Sequence[Any], device: torch.device
) -> dict[str, Callable[[Tensor], Tensor]]:
    """On a GPU, the dense forms run on cuBLAS and the others on cuSPARSE."""
    whole = [(masked(layer).to(device), layer.bias.to(device)) for layer in modules]
    forms: dict[str, Callable[[Tensor], Tensor]] = {}
    for prefix, (inputs, layers) in ("", (None, whole)), ("compacted ", compacted(whole)):
        forms[prefix + "dense"] = partial(
            dense, [(w.T.contiguous(), bias) for w, bias in layers], inputs
        )
        forms[prefix + "CSR"] = partial(
            sparse, [(csr(w), bias[:, None]) for w, bias in layers], inputs
        )
    return forms


def sampling_forms(
    modules: Sequence[Any], rate: float | None, samples: int
) -> dict[str, Callable[[Tensor], Any]]:
    """Dropout at `rate`, or else Sparse VD. Each gives the moments and the entropies."""
    layers = [
        (own.weight, None, own.bias) if rate else (masked(own), own.log_sigma2.exp(), own.bias)
        for own in modules
    ]

    def moments(x: Tensor, share: bool) -> tuple[Tensor, ...]:
        shape = (samples, len(x), -1)
        x = x if share else x.expand(shape)
        for index, (w, s, bias) in enumerate(layers):
            x = x.relu() if index else x
            if rate:
                x = nn.functional.linear(nn.functional.dropout(x, rate), w, bias)
            else:
                mean = nn.functional.linear(x, w, bias).expand(shape)
                x = torch.addcmul(
                    mean, nn.functional.linear(x * x, s).sqrt(), torch.randn_like(mean)
                )
        p = x.softmax(-1)
        entropy = torch.special.entr(p.mean(0)).sum(-1)
        return p.mean(0), p.var(0), entropy, entropy - torch.special.entr(p).sum(-1).mean(0)

    def in_parts(run: Callable[[Tensor], Any], x: Tensor) -> list[Tensor]:
        # Parts that fit the cache are faster on a CPU.
        return [
            torch.cat(parts)
            for parts in zip(*map(run, x.split(len(x) if x.is_cuda else 20)), strict=True)
        ]

    runs: dict[str, Callable[[Tensor], Any]] = {"batched": partial(moments, share=False)}
    if not rate:
        runs["first layer shared"] = partial(moments, share=True)
    runs["the same, compiled"] = torch.compile(partial(moments, share=not rate), dynamic=False)
    return {name: partial(in_parts, run) for name, run in runs.items()}


def fit_laplace(model: nn.Module, indices: Tensor, x: Tensor) -> Any:
    from laplace import Laplace

    fitted = Laplace(
        model,
        "classification",
        subset_of_weights="subnetwork",
        hessian_structure="full",
        subnetwork_indices=indices,
    )
    data = torch.utils.data.TensorDataset(x, torch.zeros(len(x), dtype=torch.long))
    fitted.fit(torch.utils.data.DataLoader(data, batch_size=10))
    return fitted
