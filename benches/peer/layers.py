"""Times single layers through the PyTorch adapter against the same layers in PyTorch's own ops.

The shapes come from common networks, and from the edges: tiny, ragged and very large.
Each line has the best peer's time, and its ratio to ours: with the channels first, and then last.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from run import interleave, set_up, timer
from torch import Tensor
from torch.nn import functional
from torch_inference import masked

import sparse_vd.torch as svd

Case = tuple[Callable[..., Any], tuple[int, ...]]


def linear(inputs: int, outputs: int, batch: int) -> Case:
    return partial(svd.Linear, inputs, outputs), (batch, inputs)


def convolution(channels: tuple[int, int], taps: int, side: int, batch: int, **more: Any) -> Case:
    layer = partial(svd.Conv2d, *channels, taps, padding=taps // 2, **more)
    return layer, (batch, channels[0], side, side)


CASES = {
    "linear 3x2@1": linear(3, 2, 1),
    "linear 777x333@57": linear(777, 333, 57),
    "linear 768x3072@1": linear(768, 3072, 1),
    "linear 768x3072@512": linear(768, 3072, 512),
    "linear 13x5@100000": linear(13, 5, 100_000),
    "linear 50000x3@64": linear(50_000, 3, 64),
    "linear 3x50000@64": linear(3, 50_000, 64),
    "conv 3-5 3x3 7@2": convolution((3, 5), 3, 7, 2),
    "conv 3-64 7x7/2 224@4": convolution((3, 64), 7, 224, 4, stride=2),
    "conv 64-64 3x3 56@8": convolution((64, 64), 3, 56, 8),
    "conv 512-512 3x3 7@16": convolution((512, 512), 3, 7, 16),
    "conv 256-64 1x1 28@16": convolution((256, 64), 1, 28, 16),
    "conv depthwise 96 3x3 28@16": convolution((96, 96), 3, 28, 16, groups=96),
    "conv 32 groups 128 3x3 28@8": convolution((128, 128), 3, 28, 8, groups=32),
    "conv 1-1 3x3 1000@1": convolution((1, 1), 3, 1000, 1),
}


def plain(layer: Any, x: Tensor) -> Tensor:
    """What the layer computes in its current mode, by LRT."""
    product = functional.linear if isinstance(layer, svd.Linear) else layer._conv_forward
    method, w, bias = layer.method.name, layer.weight, layer.bias
    if method == "sparse-vd":
        w = masked(layer)
    if not layer.training or method == "dense":
        return product(x, w, bias)
    if method == "binary-dropout":
        return product(functional.dropout(x, layer.method.rate), w, bias)
    if method == "gaussian-dropout":
        return product(torch.addcmul(x, x, torch.randn_like(x)), w, bias)
    if method == "sparse-vd":
        s = layer.log_sigma2.exp()
    elif method == "mean-field":
        s = functional.softplus(layer.rho).square()
        bias = bias + functional.softplus(layer.bias_rho) * torch.randn_like(bias)
    else:
        s = layer.log_alpha.clamp(max=0).exp().view(-1, *[1] * (w.dim() - 1)) * w.square()
    mean = product(x, w, bias)
    return torch.addcmul(mean, (product(x * x, s, None) + 1e-30).sqrt(), torch.randn_like(mean))


def job(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
    if not layer.training:
        return partial(torch.no_grad()(forward), x)
    x = x.clone().requires_grad_()
    g, wanted = torch.randn_like(forward(x)), [x, *layer.parameters()]
    return lambda: torch.autograd.grad(forward(x), wanted, g)


def race(layer: Any, x: Tensor, options: argparse.Namespace) -> str:
    forms: dict[str, Callable[[Any, Tensor], Tensor]] = {"eager": plain}
    if options.compile:
        torch.compiler.reset()
        forms["compiled"] = torch.compile(forms["eager"])
    formats = {"": (layer, x)}
    if x.dim() == 4:
        last = copy.deepcopy(layer).to(memory_format=torch.channels_last)
        formats[", channels last"] = (last, x.contiguous(memory_format=torch.channels_last))
    jobs = {}
    for suffix, (own, own_x) in formats.items():
        jobs["ours" + suffix] = job(own, own, own_x)
        for name, form in forms.items():
            jobs[name + suffix] = job(own, partial(form, own), own_x)
    result = interleave({name: timer(run, x.is_cuda) for name, run in jobs.items()}, options.rounds)
    ratios = result["ratio"]
    best, peer = min((ratio, name) for name, ratio in ratios.items() if not name.startswith("ours"))
    ours = "".join(f"{best / ratios['ours' + suffix]:6.2f}x" for suffix in formats)
    return f"{result['step_ms'][peer]:9.3f} ms {peer:<24}{ours:<14}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the cases' names")
    parser.add_argument("--method", action="append", help="default: sparse-vd")
    parser.add_argument("--compile", action="store_true", help="also race torch.compile")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    set_up(options.device)
    for method in options.method or ["sparse-vd"]:
        print(f"{method:<30}{'forward and backward':<51}the mean")
        for name, (make, shape) in CASES.items():
            if options.only not in name:
                continue
            layer = make(method=method, device=options.device).eval()
            x = torch.randn(shape, device=options.device)
            torch.testing.assert_close(layer(x), plain(layer, x), rtol=1e-2, atol=1e-2)
            times = [race(layer.train(mode), x, options) for mode in (True, False)]
            print(f"{name:<30}{''.join(times)}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
