"""Takes a trained network to each sparsity on Fashion-MNIST, beside gradual magnitude pruning.

    python sparsity.py resnet18       # timm/resnet18.a1_in1k, which needs `timm`
    python sparsity.py transformer

Both methods start from the same dense network, and get the same batches, steps and cubic curve.
Each tries the same learning rates at one sparsity, and keeps the best on the validation rows.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path

import fashion
import torch
from torch import nn
from torch.nn import functional

import sparse_vd.torch as svd

# As in `svd.Schedule`: the share of the run over which the sparsity rises, and how often it does.
RAMP = 0.7
INTERVAL = 20
# A third of the default, which suited the transformer on the validation rows.
SPREAD_RATE = 0.01


def pretrained(name: str) -> nn.Module:
    if name == "transformer":
        return fashion.SmallTransformer().to(fashion.DEVICE)
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1)
    return model.to(fashion.DEVICE, memory_format=torch.channels_last)


def on_our_kernels(model: nn.Module) -> nn.Module:
    """With no noise. On a CPU they are faster than PyTorch's for such small images."""
    return svd.convert(model, method="dense")


class Run:
    """Some steps of Adam, whose rate falls to zero over those after the ramp."""

    def __init__(self, data: fashion.Examples, steps: int, rate: float, seed: int) -> None:
        self.data = data
        self.steps = steps
        self.rate = rate
        self.seed = seed

    def train(
        self, model: nn.Module, adam: torch.optim.Optimizer, after_step: Callable[[int], None]
    ) -> None:
        torch.manual_seed(self.seed)
        rates = torch.optim.lr_scheduler.LambdaLR(
            adam, lambda step: min((1 - step / self.steps) / (1 - RAMP), 1)
        )
        model.train()
        for step, (images, labels) in enumerate(self.data.at_random(self.steps, self.seed), 1):
            adam.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            adam.step()
            rates.step()
            after_step(step)

    def dense(self, model: nn.Module) -> nn.Module:
        self.train(on_our_kernels(model), svd.Adam(model.parameters(), self.rate), lambda _: None)
        return svd.to_plain(model)

    def sparse_vd(self, model: nn.Module, sparsity: float) -> nn.Module:
        svd.convert(
            model, skip=[name for name, _ in model.named_parameters() if name == "positions"]
        )
        adam = svd.Adam(svd.parameter_groups(model, self.rate, spread_lr=SPREAD_RATE))
        examples = len(self.data.labels)
        schedule = svd.Schedule(model, self.steps, examples, sparsity=sparsity, optimizer=adam)
        self.train(model, adam, lambda _: schedule.step())
        return svd.to_plain(model)

    def magnitude(self, model: nn.Module, sparsity: float) -> nn.Module:
        """Zhu and Gupta's gradual pruning, under one threshold for all layers."""
        weights = prunable(model)
        masks = [torch.ones_like(weight) for weight in weights]

        @torch.no_grad()
        def prune(step: int) -> None:
            torch._foreach_mul_(weights, masks)
            if step % INTERVAL == 0 and step < RAMP * self.steps + INTERVAL:
                share = sparsity * (1 - (1 - min(step / (RAMP * self.steps), 1)) ** 3)
                sizes = torch.cat([weight.abs().flatten() for weight in weights])
                threshold = sizes.kthvalue(max(round(share * len(sizes)), 1)).values
                for weight, mask in zip(weights, masks, strict=True):
                    weight *= mask.copy_(weight.abs() > threshold)

        self.train(on_our_kernels(model), svd.Adam(model.parameters(), self.rate), prune)
        return svd.to_plain(model)


Method = Callable[[Run, nn.Module, float], nn.Module]


def prunable(model: nn.Module) -> list[nn.Parameter]:
    named = model.named_parameters()
    return [parameter for name, parameter in named if parameter.dim() > 1 and name != "positions"]


def sparsity_of(model: nn.Module) -> float:
    weights = prunable(model)
    return sum(int((each == 0).sum()) for each in weights) / sum(each.numel() for each in weights)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet18", "transformer"])
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--dense", type=Path, help="keeps the dense network between runs")
    parser.add_argument("--dense-steps", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.9, 0.95, 0.98, 0.995])
    parser.add_argument("--tune-at", type=float, default=0.98)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--seeds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    given = options()
    training, validation = fashion.training_and_validation(given.data)
    test = fashion.read(given.data, "t10k")
    torch.manual_seed(0)
    dense = pretrained(given.model)
    if given.dense and given.dense.exists():
        svd.load_state(dense, given.dense)
    else:
        dense = Run(training, given.dense_steps, rate=2e-3, seed=100).dense(dense)
        if given.dense:
            svd.save_state(dense, given.dense)
    print(f"dense: {fashion.error(dense, test):.2f}% test error", flush=True)

    for method in (Run.magnitude, Run.sparse_vd):

        def pruned(sparsity: float, rate: float, seed: int, method: Method = method) -> nn.Module:
            return method(Run(training, given.steps, rate, seed), copy.deepcopy(dense), sparsity)

        trials = {rate: pruned(given.tune_at, rate, seed=0) for rate in given.rates}
        scores = {rate: fashion.error(model, validation) for rate, model in trials.items()}
        rate = min(scores, key=scores.__getitem__)
        print(f"{method.__name__}: validation error by rate {scores}", flush=True)
        for sparsity in given.sparsities:
            errors = []
            for seed in range(given.seeds):
                was_tried = (sparsity, seed) == (given.tune_at, 0)
                model = trials[rate] if was_tried else pruned(sparsity, rate, seed)
                errors.append(round(fashion.error(model, test), 2))
            print(
                f"{method.__name__} at {sparsity_of(model):.2%}: "
                f"{statistics.mean(errors):.2f}% test error, from {errors}",
                flush=True,
            )


if __name__ == "__main__":
    main()
