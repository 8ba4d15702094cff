"""Making the pruned copy of a model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ._chain import Chain, Unsupported
from ._folding import FoldedBatchNorm, fold, foldable_norms
from ._hooks import hand_over_hooks
from ._layer import Layer
from ._layers import Conv1d, Conv2d, Linear, TransposedLinear
from ._models import copy_of, layers_of, replace_modules
from ._network import Ends, Network
from ._plain import settle_noisy_weights
from ._pruned import Pruned
from ._pruned_layers import (
    PrunedConv1d,
    PrunedConv2d,
    PrunedLayer,
    PrunedLinear,
    PrunedTransposedLinear,
)

_PRUNED_CLASSES: dict[Any, type[PrunedLayer]] = {
    Linear: PrunedLinear,
    TransposedLinear: PrunedTransposedLinear,
    Conv1d: PrunedConv1d,
    Conv2d: PrunedConv2d,
}


def _as_one_chain(model: nn.Module, input_shape: Sequence[int] | None) -> Pruned | None:
    ends = model if isinstance(model, Network) else Ends()
    try:
        chain = Chain(model, for_inference=True)
    except Unsupported:
        return None
    pruned = Pruned(chain, ends.ends())
    hand_over_hooks(model, pruned)
    pruned._flattens |= isinstance(model, Network)
    if input_shape or ends.input_shape:
        pruned.native(input_shape or ends.input_shape)
    return pruned


def _layer_by_layer(model: nn.Module, fold_batch_norms: bool) -> Any:
    norm_after = foldable_norms(model) if fold_batch_norms else {}
    layer_before = {norm: layer for layer, norm in norm_after.items()}

    def replacement(module: nn.Module) -> nn.Module | None:
        if module in layer_before:
            return FoldedBatchNorm(module, layer_before[module]).eval()
        if not isinstance(module, Layer) or "forward" in vars(module):
            return None
        kinds = [
            pruned
            for ours, pruned in _PRUNED_CLASSES.items()
            if isinstance(module, ours) and type(module).forward is ours.forward
        ]
        if not kinds:
            return None
        weight = module.masked_weight()
        bias: Tensor | None = module.bias
        if module in norm_after:
            weight, bias = fold(weight, bias, norm_after[module])
        return kinds[0](module, module.oriented(weight), bias)

    return replace_modules(model, replacement)


def prune(
    model: nn.Module,
    *,
    threshold: float | None = None,
    input_shape: Sequence[int] | None = None,
    fold_batch_norms: bool = True,
) -> Any:
    """A copy of the model for inference, whose sparse_vd layers run on the sparse kernels.

    A `torch.nn.Sequential` that `save` could write becomes one `Pruned`, without its dead units.
    Any other model keeps its classes, and each fused layer becomes a `PrunedLayer`, which takes
    over a batch norm that alone receives its output. Other weights become plain ones with zeros.
    `threshold` replaces the layers'.
    """
    if not layers_of(model):
        raise ValueError("the model has no sparse_vd layer to prune")
    copied = copy_of(model).requires_grad_(False).eval()
    if threshold is not None:
        for layer in layers_of(copied):
            layer.threshold = threshold
    settle_noisy_weights(copied)
    whole = _as_one_chain(copied, input_shape)
    return _layer_by_layer(copied, fold_batch_norms) if whole is None else whole
