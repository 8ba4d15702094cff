"""The passes over Sparse VD's weights that a schedule needs, on their own devices."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_vd import _native

from ._layer import Layer
from ._memory import adjacent, flat, has_channels_last, matrix, place_of


def count_kept(layers: Sequence[Layer], thresholds: Sequence[float]) -> list[int]:
    """All the layers' kept weights under each threshold. It waits once for each device."""
    on_devices: dict[torch.device, list[Layer]] = defaultdict(list)
    for layer in layers:
        on_devices[layer.theta.device].append(layer)
    totals = torch.zeros(len(thresholds), dtype=torch.int64, device="cpu")
    for device, own_layers in on_devices.items():
        counts = torch.zeros(len(own_layers), len(thresholds), dtype=torch.int32, device=device)
        for layer, row in zip(own_layers, counts, strict=True):
            parameters = [layer.oriented(own).float() for own in (layer.theta, layer.log_sigma2)]
            channels_last = has_channels_last(parameters[0])
            theta, log_sigma2 = (adjacent(own, channels_last) for own in parameters)
            with place_of(counts, parameters) as place:
                _native.count_kept(
                    place, _packed(theta), _packed(log_sigma2), thresholds, flat(row)
                )
        totals += counts.cpu().sum(0)
    return list(totals.tolist())


def _packed(tensor: Tensor) -> _native.Matrix:
    """A tensor with no gaps, whose first dimension is its slowest."""
    return matrix(tensor.as_strided((len(tensor), tensor[0].numel()), (tensor[0].numel(), 1)))


def prune_groups(layer: Layer, pruned: int) -> None:
    """Zeroes this many of each four weights that differ only in their input."""
    theta = layer.theta
    log_sigma2 = layer.log_sigma2
    dimension = layer.input_dimension
    if theta.movedim(dimension, -1).is_contiguous():
        theta = theta.movedim(dimension, -1)
        log_sigma2 = log_sigma2.movedim(dimension, -1)
        dimension = theta.dim() - 1
    means = adjacent(theta.float())
    spreads = adjacent(log_sigma2)
    stride = math.prod(theta.shape[dimension + 1 :])
    cols = theta.shape[dimension] * stride
    with place_of(means, [spreads]) as place:
        rows = (matrix(means.view(-1, cols)), matrix(spreads.view(-1, cols)))
        _native.prune_groups(place, *rows, stride, pruned)
    if means is not theta:
        theta.copy_(means)
    torch.autograd.graph.increment_version(layer.theta)
