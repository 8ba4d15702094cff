"""One forward pass of a plain model, and the gradients at its layers' outputs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ._batches import Batch
from ._products import at_outputs


class Call(NamedTuple):
    """One call of a layer."""

    layer: nn.Module
    inputs: Any
    """What was kept of its input."""
    edge: GradientEdge
    rows: int


class Tape:
    """Hooks note each call of these layers, and have `keep` copy what is needed of its input."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        layers: Collection[nn.Module],
        keep: Callable[[nn.Module, Tensor], Any],
    ) -> None:
        self.calls: list[Call] = []
        self.examples = batch.examples
        # For each call, whether its rows go through all examples before the next token's.
        self.has_tokens_first: list[bool] = []

        self._has_recurrence = any(isinstance(module, nn.RNNBase) for module in model.modules())
        self._layers = layers
        self._keep = keep
        self._is_recording = True
        with self._hooks(), torch.inference_mode(False), torch.enable_grad():
            self._outputs = batch.with_inputs(lambda own: own.detach().clone()).outputs_of(model)
        self._is_recording = False
        if not (self.calls and self._outputs.requires_grad):
            raise ValueError(
                "no gradient reaches the chosen layers: they run under no_grad, "
                "or their `forward` is called directly, which skips hooks"
            )
        self.outputs = self._outputs.detach()

    def _note(self, layer: nn.Module, arguments: Any, keywords: Any, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        output = output if output.requires_grad else output.detach().requires_grad_()
        if self._is_recording:
            x = arguments[0] if arguments else next(iter(keywords.values()))
            # Nothing that is kept may join the graph.
            with torch.no_grad():
                rows = len(at_outputs(layer, output))
                inputs = self._keep(layer, x.detach())
            self.calls.append(Call(layer, inputs, get_gradient_edge(output), rows))
        # What follows may work in place.
        return output.clone()

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                hook = layer.register_forward_hook(self._note, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
            if self._has_recurrence:
                # cuDNN's have no backward pass in eval mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield

    def gradients(self, direction: Tensor) -> list[Tensor | None]:
        """For each call, [rows, outputs, positions], or None if the model's output ignores it."""
        edges = [call.edge for call in self.calls]
        direction = direction.to(self.outputs)
        # Activation checkpointing runs the layers again, and they must do as they did.
        with self._hooks():
            found = torch.autograd.grad(
                self._outputs, edges, direction, retain_graph=True, allow_unused=True
            )
        pairs = zip(self.calls, found, strict=True)
        return [None if g is None else at_outputs(call.layer, g) for call, g in pairs]

    def pattern(self) -> tuple[Any, ...]:
        """Passes that have the same one are taken to order their rows alike."""
        return tuple((call.layer, call.rows / self.examples) for call in self.calls)

    def find_row_orders(self) -> list[bool] | None:
        """What `has_tokens_first` is, or None if some row belongs to no one example.

        A gradient from some examples' outputs shows which rows are theirs.
        """
        if any(call.rows % self.examples for call in self.calls):
            return None
        generator = torch.Generator().manual_seed(0)
        is_silent = torch.randperm(self.examples, generator=generator, device="cpu") % 2 == 1
        direction = torch.randn(self.outputs.shape, generator=generator, device="cpu")
        direction[is_silent] = 0
        orders = []
        for g in self.gradients(direction):
            is_reached = torch.zeros(self.examples) if g is None else g.flatten(1).any(1).cpu()
            if not is_reached.view(self.examples, -1)[is_silent].any():
                orders.append(False)
            elif not is_reached.view(-1, self.examples)[:, is_silent].any():
                orders.append(True)
            else:
                return None
        return orders

    def by_example(self, call: int, values: Tensor) -> Tensor:
        """From [rows, columns, positions] to [examples, columns, all of an example's positions]."""
        if len(values) == self.examples:
            return values
        if self.has_tokens_first[call]:
            return values.unflatten(0, (-1, self.examples)).permute(1, 2, 0, 3).flatten(2)
        return values.unflatten(0, (self.examples, -1)).transpose(1, 2).flatten(2)
