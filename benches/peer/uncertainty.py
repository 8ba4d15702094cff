"""Times `svd.laplace` against laplace-torch, and `svd.predict` against bayesian-torch."""

import argparse
import copy
import ctypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn
from fashion import small_resnet
from laplace import Laplace
from run import interleave, set_up, timer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import sparse_vd.torch as svd

SIZE = 1000
SAMPLES = 30
RHO = -4.0


def peak_megabytes(job: Callable[[], object]) -> float:
    """What the job adds to the resident memory, at most. It needs Linux and glibc."""

    def resident(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1000

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    job()
    return resident("VmHWM") - before


def race(name: str, jobs: dict[str, Callable[[], object]], rounds: int) -> None:
    result = interleave({side: timer(job, False) for side, job in jobs.items()}, rounds)
    ratios = "".join(f"{result['ratio'][peer]:7.2f}x {peer}" for peer in list(jobs)[1:])
    print(f"{name:<32}{result['step_ms']['ours']:10.1f} ms{ratios}", flush=True)


def laplace_jobs(examples: int) -> dict[str, Callable[[], object]]:
    """Both fit the same random weights. The peer's time for an example grows with its batch."""
    model = small_resnet().cpu().eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    indices = torch.randperm(count)[:SIZE].sort().values
    data = TensorDataset(torch.rand(examples, 1, 28, 28), torch.randint(10, (examples,)))
    plain = copy.deepcopy(model).to(memory_format=torch.contiguous_format)

    def ours() -> svd.Laplace:
        return svd.laplace(model, DataLoader(data, 32), select=indices, prior_precision=1.0)

    def theirs(batch: int) -> Laplace:
        subnetwork = {"subset_of_weights": "subnetwork", "subnetwork_indices": indices}
        peer = Laplace(plain, "classification", hessian_structure="full", **subnetwork)
        peer.fit(DataLoader(data, batch))
        return peer

    want = theirs(4).posterior_precision
    print(f"the precisions differ by {(ours().precision() - want).norm() / want.norm():.1e}")
    return {
        "ours": ours,
        **{f"laplace-torch @ {batch}": partial(theirs, batch) for batch in (2, 4, 8)},
        "ours, choosing by variance": lambda: svd.laplace(
            model, DataLoader(data, 32), size=SIZE, prior_precision=1.0
        ),
    }


def prediction_jobs(model: nn.Module, x: Tensor) -> dict[str, Callable[[], object]]:
    """Mean field with the same deviations. The peer makes only a mean and a variance."""
    converted = svd.convert(copy.deepcopy(model), method="mean-field", initial_spread=RHO)
    peer = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0}
    others = {"posterior_rho_init": RHO, "type": "Reparameterization", "moped_enable": False}
    dnn_to_bnn(peer, prior | others)
    peer.eval()
    last = copy.deepcopy(peer).to(memory_format=torch.channels_last)

    @torch.no_grad()
    def theirs(network: nn.Module) -> object:
        return torch.var_mean(torch.stack([network(x).softmax(1) for _ in range(SAMPLES)]), 0)

    jobs: dict[str, Callable[[], object]] = {
        "ours": lambda: svd.predict(converted, x, SAMPLES),
        "bayesian-torch": lambda: theirs(peer),
    }
    return jobs | ({"with channels last": lambda: theirs(last)} if x.dim() == 4 else {})


def perceptron(*widths: int) -> nn.Module:
    pairs = zip(widths, widths[1:], strict=False)
    modules = [module for pair in pairs for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*modules[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["fit", "predict"])
    parser.add_argument("--examples", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    set_up("cpu")
    if options.part == "fit":
        jobs = laplace_jobs(options.examples)
        race(f"ResNet, {options.examples} examples", jobs, options.rounds)
        print({side: f"{peak_megabytes(job):.0f} MB" for side, job in jobs.items()})
        return
    cases: list[tuple[str, nn.Module, tuple[int, ...], list[int]]] = []
    cases += [("784-300-100-10", perceptron(784, 300, 100, 10), (784,), [1, 100, 1000])]
    cases += [("40-512-512-3", perceptron(40, 512, 512, 3), (40,), [16, 500])]
    cases += [("ResNet", small_resnet().cpu(), (1, 28, 28), [1, 100])]
    for name, model, shape, batches in cases:
        for batch in batches:
            jobs = prediction_jobs(model, torch.rand(batch, *shape))
            race(f"{name} @ {batch}", jobs, options.rounds)


if __name__ == "__main__":
    main()
