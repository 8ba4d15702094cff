"""Compares four kinds of uncertainty on a small ResNet, on rotated images and on other data.

    python rotation.py --other mnist/ --plot rotation.svg

It trains on Fashion-MNIST. `--other` is a folder of MNIST's IDX files. The plot needs matplotlib.
"""

import argparse
import copy
import functools
import math
from collections.abc import Callable
from pathlib import Path

import fashion
import torch
from torch import Tensor, nn
from torch.nn import functional

import sparse_vd.torch as svd

ANGLES = [0, 15, 30, 60, 90]
SCORES = {"test_error": "Error", "nll": "NLL", "ece": "ECE"}
SAMPLES = 20

Predictor = Callable[[list[tuple[Tensor, Tensor]]], svd.Prediction]


def train(model: nn.Module, adam: svd.Adam, data: fashion.Examples, steps: int) -> nn.Module:
    rates = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)
    model.train()
    for images, labels in data.at_random(steps, seed=steps):
        adam.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        adam.step()
        rates.step()
    return model


def predictors(
    data: fashion.Examples, unseen: fashion.Examples, steps: int
) -> dict[str, Predictor]:
    point = fashion.small_resnet()
    train(point, svd.Adam(point, 5e-3), data, steps)
    dropout = fashion.small_resnet(dropout=0.1)
    train(dropout, svd.Adam(dropout, 5e-3), data, steps)
    mean_field = svd.convert(copy.deepcopy(point), method=svd.MeanField(0.05), moped=0.1)
    groups = svd.parameter_groups(mean_field, 1e-3)
    train(mean_field, svd.Adam(groups, kl_weight=0.1 / len(data.labels)), data, steps // 4)
    posterior = svd.laplace(point, data.in_order(), validation=unseen.in_order())
    return {
        "Point estimate": functools.partial(svd.predict, point, samples=0),
        "MC dropout": functools.partial(svd.predict, dropout, samples=SAMPLES),
        "Mean field": functools.partial(svd.predict, mean_field, samples=SAMPLES),
        "Laplace": posterior.predict,
    }


def rotated(examples: fashion.Examples, degrees: float) -> fashion.Examples:
    images = examples.images
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    turn = images.new_tensor([[cosine, -sine, 0], [sine, cosine, 0]]).expand(len(images), 2, 3)
    grid = functional.affine_grid(turn, list(images.shape), align_corners=False)
    return examples._replace(images=functional.grid_sample(images, grid, align_corners=False))


def auroc(familiar: Tensor, strange: Tensor) -> float:
    """The chance that a strange example scores above a familiar one. A tie counts half."""
    return float(((strange[:, None] - familiar).sign().mean() + 1) / 2)


def plot(curves: dict[str, list[dict[str, float]]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (score, title) in zip(figure.subplots(1, 3), SCORES.items(), strict=True):
        for name, curve in curves.items():
            axes.plot(ANGLES, [metrics[score] for metrics in curve], marker="o", label=name)
        axes.set(title=title, xlabel="Rotation in degrees", xticks=ANGLES, ylim=(0, None))
    figure.axes[0].legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--other", type=Path, required=True)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--rows", type=int, default=10_000, help="to train on")
    parser.add_argument("--test-rows", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()
    training, validation = fashion.training_and_validation(options.data)
    scored = slice(options.test_rows)
    test = fashion.read(options.data, "t10k").rows(scored)
    other = fashion.read(options.other, "t10k").rows(scored)

    torch.manual_seed(0)
    methods = predictors(training.rows(slice(options.rows)), validation.rows(scored), options.steps)
    print("Error / NLL / ECE at", ANGLES, "degrees; AUROC by entropy, and by mutual information")
    curves = {}
    for name, predict in methods.items():
        predictions = [predict(rotated(test, angle).in_order()) for angle in ANGLES]
        curves[name] = [prediction.metrics() for prediction in predictions]
        cells = ["{test_error:.1%} / {nll:.2f} / {ece:.3f}".format(**each) for each in curves[name]]
        familiar = predictions[0]
        strange = predict(other.in_order())
        cells.append(f"{auroc(familiar.entropy, strange.entropy):.3f}")
        cells.append(f"{auroc(familiar.mutual_information, strange.mutual_information):.3f}")
        print("|", " | ".join([name, *cells]), "|", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
