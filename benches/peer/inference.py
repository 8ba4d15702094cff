"""Times pruned models, Monte Carlo prediction and Laplace against PyTorch, after checking them."""

import argparse
import copy
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch_inference as peers
from run import LENET, PYTHON, Ours, interleave, print_times, set_up, timer
from torch import Tensor, nn

import sparse_vd.torch as svd


def chain(layers: list[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])


def thinned(sparsity: float) -> nn.Sequential:
    """LeNet-300-100 with weights pruned at random, which leaves few units dead."""
    layers = [svd.Linear(inputs, outputs) for inputs, outputs in pairwise(LENET)]
    for layer in layers:
        layer.log_sigma2.data = torch.where(torch.rand_like(layer.weight) < sparsity, 9.0, -50.0)
    return chain(layers)


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.ours, self.gpu = options, Ours(options), options.device == "cuda"
        self.files = {"model": str(folder / "model"), "x": str(folder / "x")}

    def start(self, model: nn.Module, batch: int) -> Tensor:
        """Gives the worker a model and a random input, which it returns."""
        x = torch.randn(batch, LENET[0])
        svd.save(model, self.files["model"])
        x.numpy().tofile(self.files["x"])
        return x.to(self.options.device)

    def ask(self, job: Any, count: int = 0) -> Any:
        return self.ours.ask(query={"gpu": self.gpu, "job": job, "count": count, **self.files})

    def race(
        self, title: str, jobs: dict[str, Any], others: Mapping[str, Callable[[], Any]]
    ) -> None:
        timers: dict[str, Callable[[int], float]] = {
            name: partial(self.ask, job) for name, job in jobs.items()
        }
        timers |= {name: timer(run, self.gpu) for name, run in others.items()}
        print(title)
        print_times(interleave(timers, self.options.rounds))

    def pruned(self, title: str, model: nn.Sequential, batch: int, with_peers: bool) -> None:
        x, others = self.start(model, batch), {}
        if with_peers:
            forms = {PYTHON: svd.prune(model)} | peers.pruned_forms(model[::2], x.device)
            others = {name: partial(form, x) for name, form in forms.items()}
        ours = torch.tensor(self.ask("pruned")).view(batch, -1)
        for theirs in [
            torch.tensor(self.ask("dense")).view(batch, -1),
            *(run().cpu() for run in others.values()),
        ]:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * float(ours.abs().max()))
        self.race(f"{title}, batch {batch}", {"ours": "pruned", "our dense path": "dense"}, others)

    def samples(self, method: Any, batch: int) -> None:
        model = chain([svd.Linear(*widths, method=method) for widths in pairwise(LENET)])
        x, job = self.start(model, batch), {"samples": 100}
        forms = peers.sampling_forms(
            copy.deepcopy(model).to(x.device)[::2], getattr(method, "rate", None), 100
        )
        others: dict[str, Callable[[], Any]] = {
            name: partial(form, x) for name, form in forms.items()
        }
        ours = torch.tensor(self.ask(job)).view(batch, -1)
        for run in others.values():
            assert (ours - run()[0].cpu()).abs().mean() < 0.02, "the predictions differ"
        self.race(f"100 samples of {method}, {batch} examples", {"ours": job}, others)

    def laplace(self) -> None:
        """laplace-torch's time is linear in the examples, so it gets few."""
        model = chain([nn.Linear(*widths) for widths in pairwise(LENET)])
        indices = (
            torch.randperm(sum(own.numel() for own in model.parameters()))[:1000].sort().values
        )
        x, job = self.start(model, 100), {"laplace": indices.tolist()}
        theirs = peers.fit_laplace(model, indices, x)
        pairs = zip(
            self.ask(job),
            (theirs.posterior_precision, theirs(x, link_approx="probit")),
            strict=True,
        )
        for name, (ours, wanted) in zip(("precision", "probit predictive"), pairs, strict=True):
            difference = (
                torch.tensor(ours).view_as(wanted) - wanted
            ).abs().max() / wanted.abs().max()
            print(f"the {name} agrees with laplace-torch's within {difference:.0e}")
            assert difference < 1e-4
        self.start(model, 5000)
        fit = timer(lambda: peers.fit_laplace(model, indices, x[:50]), False)
        timers: dict[str, Callable[[int], float]] = {
            "ours": lambda _: self.ask(job, 1) / 5000,
            "laplace-torch": lambda _: fit(1) / 50,
        }
        print("Laplace over 1,000 weights, for each example")
        print_times(interleave(timers, self.options.rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["pruned", "sparsities", "samples", "laplace"])
    parser.add_argument("--worker", required=True, help="the peer-worker program")
    parser.add_argument("--model", help="a trained LeNet-300-100; default: one pruned at random")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    set_up(options.device)
    torch.manual_seed(0)
    torch.set_grad_enabled(options.study == "laplace")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        if options.study == "pruned":
            trained = options.model and [
                own for own in svd.load(options.model) if isinstance(own, svd.Linear)
            ]
            for batch in 1, 100, 10_000:
                bench.pruned("pruned", chain(trained) if trained else thinned(0.99), batch, True)
        elif options.study == "sparsities":
            for sparsity in 0, 0.5, 0.7, 0.8, 0.85, 0.9, 0.999:
                for batch in 1, 8, 100, 2000:
                    bench.pruned(f"sparsity {sparsity}", thinned(sparsity), batch, False)
        elif options.study == "samples":
            for method in svd.SparseVD(), svd.BinaryDropout(0.2):
                for batch in 1, 500:
                    bench.samples(method, batch)
        else:
            bench.laplace()


if __name__ == "__main__":
    main()
