"""The ways to run a training step in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_model import Product, default_product, noise_shapes, objective, onednn_product

BETAS, EPSILON = (0.9, 0.999), 1e-8


@dataclass
class Problem:
    """A network, its batch, and how to train it."""

    parameters: list[Tensor]
    x: Tensor
    targets: Tensor
    per_example: bool
    learning_rate: float
    kl_weight: float

    @property
    def wants_dx(self) -> bool:
        return len(self.parameters) == 3

    def fresh_noise(self, channels_last: bool) -> list[Tensor]:
        def normals(shape: list[int]) -> Tensor:
            if len(shape) == 4 and channels_last:
                moved = [shape[0], *shape[2:], shape[1]]
                return torch.randn(moved, device=self.x.device).movedim(3, 1)
            return torch.randn(shape, device=self.x.device)

        return list(map(normals, noise_shapes(self.parameters, self.x, self.per_example)))


@dataclass(frozen=True)
class Variant:
    name: str
    compiled: bool = False
    product: Product = default_product
    # Whether Adam is part of the compiled graph, where it can fuse with the KL's gradient.
    whole: bool = False
    channels_last: bool = False


EAGER = Variant("eager")
COMPILED = Variant("compiled", compiled=True)
WHOLE = Variant("compiled with Adam", compiled=True, whole=True)
ONEDNN = Variant("compiled, oneDNN", compiled=True, product=onednn_product)
WHOLE_ONEDNN = Variant("compiled with Adam, oneDNN", True, onednn_product, whole=True)
EAGER_LAST = Variant("eager, channels last", channels_last=True)
COMPILED_LAST = Variant("compiled, channels last", compiled=True, channels_last=True)
WHOLE_LAST = Variant("with Adam, channels last", compiled=True, whole=True, channels_last=True)


class Stepper:
    """Takes Adam steps on its own copy of a problem. A step returns the input's gradient."""

    def __init__(self, problem: Problem, variant: Variant) -> None:
        self.problem, self.variant = problem, variant
        self.parameters = [self._arranged(tensor) for tensor in problem.parameters]
        self.x = self._arranged(problem.x)
        self.step = self._whole_step() if variant.whole else self._autograd_step()

    def _arranged(self, tensor: Tensor) -> Tensor:
        last = self.variant.channels_last and tensor.dim() == 4
        return tensor.clone(memory_format=torch.channels_last if last else torch.preserve_format)

    def _loss(self, parameters: Sequence[Tensor], x: Tensor, noise: list[Tensor] | None) -> Tensor:
        problem = self.problem
        noise = noise or problem.fresh_noise(self.variant.channels_last)
        return objective(
            parameters, x, problem.targets, noise, problem.kl_weight, self.variant.product
        )

    def _autograd_step(self) -> Callable[[list[Tensor] | None], Tensor | None]:
        x = self.x.requires_grad_(self.problem.wants_dx)
        parameters = [tensor.requires_grad_() for tensor in self.parameters]
        adam = torch.optim.Adam(
            parameters, self.problem.learning_rate, BETAS, EPSILON, fused=True, capturable=x.is_cuda
        )
        loss = (
            torch.compile(self._loss, fullgraph=True, dynamic=False)
            if self.variant.compiled
            else self._loss
        )

        def step(noise: list[Tensor] | None) -> Tensor | None:
            adam.zero_grad()
            x.grad = None
            loss(parameters, x, noise).backward()
            adam.step()
            return x.grad

        return step

    def _whole_step(self) -> Callable[[list[Tensor] | None], Tensor | None]:
        problem, parameters = self.problem, self.parameters
        moments = [(torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in parameters]
        count = torch.zeros((), device=problem.x.device)
        differentiate = torch.func.grad(self._loss, (0, 1) if problem.wants_dx else (0,))

        def step(noise: list[Tensor] | None) -> Tensor | None:
            gradients, *dx = differentiate(parameters, self.x, noise)
            count.add_(1)
            correction = torch.sqrt(1 - BETAS[1] ** count)
            rate = problem.learning_rate * correction / (1 - BETAS[0] ** count)
            for value, gradient, (first, second) in zip(
                parameters, gradients, moments, strict=True
            ):
                first.lerp_(gradient, 1 - BETAS[0])
                second.lerp_(gradient * gradient, 1 - BETAS[1])
                value.sub_(rate * first / (second.sqrt() + EPSILON * correction))
            return dx[0] if dx else None

        compiled: Callable[[list[Tensor] | None], Tensor | None]
        compiled = torch.compile(step, fullgraph=True, dynamic=False)
        return compiled

    def runner(self) -> Callable[[], object]:
        """The fastest way to take a step with fresh noise."""
        if not self.problem.x.is_cuda:
            # On the CPU, eager randn is several times faster than the compiler's.
            return lambda: self.step(self.problem.fresh_noise(self.variant.channels_last))
        if not self.variant.compiled:
            return lambda: self.step(None)
        return captured(lambda: self.step(None))


def captured(step: Callable[[], object]) -> Callable[[], object]:
    """The whole step, optimiser included, as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()

    def replay(_keep_alive: object = step) -> None:
        graph.replay()

    return replay
