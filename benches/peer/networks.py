"""Times whole pruned networks against their dense forms in PyTorch and in onnxruntime.

The weights are pruned at random, alike in every layer. The dense ResNets have their batch norms
folded, and every ResNet has its channels last.
"""

import argparse
import copy
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnxruntime
import torch
import torchvision
from run import interleave, set_up, timer
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional

import sparse_vd.torch as svd


class Block(nn.Module):
    """A transformer encoder's layer, with heads of 64."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            projection(x).unflatten(-1, (-1, 64)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = self.attention_norm(x + self.output(attended.transpose(1, 2).flatten(2)))
        y: Tensor = self.feed_forward_norm(x + self.feed_forward(x))
        return y


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    input_shape: tuple[int, ...]


def images(name: str, batch: int, side: int = 224) -> Case:
    return Case(partial(torchvision.models.get_model, name), (batch, 3, side, side))


def tokens(count: int, width: int = 768) -> Case:
    return Case(lambda: nn.Sequential(*(Block(width) for _ in range(6))), (1, count, width))


CASES = {
    "resnet18@1": images("resnet18", 1),
    "resnet18@32": images("resnet18", 32),
    "resnet50@1": images("resnet50", 1),
    "resnet50@32": images("resnet50", 32),
    "transformer@16": tokens(16),
    "transformer@512": tokens(512),
    "resnet34 at 160@3": images("resnet34", 3, 160),
    "resnext50@1": images("resnext50_32x4d", 1),
    "mobilenet_v2@1": images("mobilenet_v2", 1),
    "transformer of 512@77": tokens(77, 512),
}


def pruned_at_random(model: nn.Module, sparsity: float) -> nn.Module:
    converted: nn.Module = svd.convert(copy.deepcopy(model))
    for layer in converted.modules():
        if isinstance(layer, svd.Layer):
            layer.log_sigma2.masked_fill_(torch.rand_like(layer.weight) < sparsity, 10.0)
    return converted


def in_onnxruntime(model: nn.Module, x: Tensor) -> Callable[[], object]:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return partial(session.run, None, {"x": x.contiguous().numpy()})


def race(name: str, case: Case, options: argparse.Namespace) -> None:
    model = case.make().eval().requires_grad_(False).to(options.device)
    x = torch.randn(case.input_shape, device=options.device)
    dense = model
    if x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
        model = model.to(memory_format=torch.channels_last)
        dense = fuse(model).to(memory_format=torch.channels_last)
    peers: dict[str, Callable[[], object]] = {"PyTorch": partial(dense, x)}
    if options.onnxruntime:
        peers["onnxruntime"] = in_onnxruntime(dense, x)
    for sparsity in options.sparsity:
        masked = pruned_at_random(model, sparsity)
        small = svd.prune(masked)
        torch.testing.assert_close(small(x[:1]), masked(x[:1]), rtol=1e-3, atol=1e-3)
        jobs = {"ours": partial(small, x)} | peers
        timers = {name: timer(job, x.is_cuda) for name, job in jobs.items()}
        result = interleave(timers, options.rounds)
        ratios = "".join(f"{result['ratio'][peer]:7.2f}x {peer}" for peer in peers)
        print(f"{name:<24}{sparsity:5.0%}{result['step_ms']['ours']:10.2f} ms{ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="parts of the cases' names")
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0.9, 0.95])
    parser.add_argument("--onnxruntime", action="store_true", help="also race it, on the CPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    set_up(options.device)
    with torch.no_grad():
        for name, case in CASES.items():
            if any(part in name for part in options.only):
                race(name, case, options)


if __name__ == "__main__":
    main()
