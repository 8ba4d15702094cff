"""Finding the batch norms that can become part of the layer before them."""

import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from ._hooks import changes_its_calls
from ._layer import Layer
from ._layers import Conv1d, Conv2d, Linear

_NORM_AFTER: dict[type[nn.Module], tuple[type[nn.Module], ...]] = {
    Linear: (nn.BatchNorm1d,),
    Conv1d: (nn.BatchNorm1d,),
    Conv2d: (nn.BatchNorm2d, nn.SyncBatchNorm),
}
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class FoldedBatchNorm(nn.Module):
    """Stands where a batch norm was, whose work the layer before it now does."""

    def __init__(self, norm: nn.Module, layer: Layer) -> None:
        super().__init__()
        self.num_features = norm.num_features
        self._dimensions = layer.theta.dim()

    def forward(self, input: Tensor) -> Tensor:
        # With other dimensions, the norm's channels would not be the layer's outputs.
        if input.dim() != self._dimensions:
            raise ValueError(
                f"a folded batch norm takes {self._dimensions} dimensions, "
                f"not {list(input.shape)}; prune with `fold_batch_norms=False`"
            )
        return input


class _Tracer(fx.Tracer):
    """It runs no hook and none of our layers."""

    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_opaque = isinstance(m, Layer) or changes_its_calls(m)
        return is_opaque or super().is_leaf_module(m, module_qualified_name)


def _graph_of(module: nn.Module) -> fx.Graph | None:
    """Its `forward`, unless that depends on its input's values or shape, or on options."""
    arguments = inspect.signature(module.forward).parameters.values()
    # A trace would follow only the branch for an option that is given.
    has_options = any(
        argument.default is not argument.empty or argument.kind is argument.VAR_KEYWORD
        for argument in arguments
    )
    if has_options or "forward" in vars(module):
        return None
    # A trace runs the user's code, which may leave stand-ins in the module's attributes.
    shared = {id(parameter): parameter for parameter in module.parameters()}
    throwaway = copy.deepcopy(module, shared)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _Tracer().trace(throwaway)
    except Exception:  # noqa: BLE001 - the user's code may raise anything when given a stand-in
        return None


def _can_fold(layer: nn.Module, norm: nn.Module) -> bool:
    return (
        type(norm) in _NORM_AFTER.get(type(layer), ())
        and norm.running_mean is not None
        and norm.num_features == len(layer.get_parameter("weight"))
        and not (changes_its_calls(layer) or changes_its_calls(norm))
    )


def _pairs(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    if not any(
        isinstance(inner, _NORMS) for child in module.children() for inner in child.modules()
    ):
        return
    graph = _graph_of(module)
    if graph is None:
        for child in module.children():
            yield from _pairs(child)
        return
    calls = {node: str(node.target) for node in graph.find_nodes(op="call_module")}
    uses = Counter(calls.values())
    uses.update(str(node.target).rpartition(".")[0] for node in graph.find_nodes(op="get_attr"))
    for node, name in calls.items():
        called = module.get_submodule(name)
        if changes_its_calls(called):
            yield from _pairs(called)
        followers = [calls.get(user) for user in node.users]
        if len(followers) == 1 and followers[0] and uses[name] == uses[followers[0]] == 1:
            yield called, module.get_submodule(followers[0])


def foldable_norms(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each layer whose output goes to one batch norm and nowhere else, with that norm.

    A module whose `forward` cannot be traced is searched child by child.
    """
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return {
        layer: norm
        for layer, norm in _pairs(model)
        if _can_fold(layer, norm) and places[layer] == places[norm] == 1
    }


def fold(weight: Tensor, bias: Tensor | None, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The weights and the bias of one layer that does the work of both."""
    scale = torch.rsqrt(norm.get_buffer("running_var").double() + norm.eps)
    shift = (0 if bias is None else bias.double()) - norm.get_buffer("running_mean").double()
    if norm.weight is not None:
        scale = scale * norm.get_parameter("weight")
    shift = shift * scale
    if norm.bias is not None:
        shift = shift + norm.get_parameter("bias")
    return weight * scale.float().view(-1, *[1] * (weight.dim() - 1)), shift.float()
