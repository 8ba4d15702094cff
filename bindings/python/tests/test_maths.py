"""Outputs and gradients against plain float64 PyTorch."""

import random

import plain
import pytest
import torch
from plain import METHODS, close, scrambled

import sparse_vd.torch as svd


def check(layer, x, device, tolerance=5e-5):
    layer, x = scrambled(layer).to(device), x.to(device).requires_grad_()
    svd.set_noise(layer, 7, 3)
    y = layer(x)
    g = torch.randn(y.shape)
    ((y * g.to(device)).sum() + 0.3 * svd.kl(layer)).backward()

    own = {
        name: values.detach().cpu().double().requires_grad_()
        for name, values in layer.named_parameters()
    }
    wide = x.detach().cpu().double().requires_grad_()
    want = plain.output(layer, own, wide)
    ((want * g).sum() + 0.3 * plain.kl(layer, own)).backward()
    close(y, want, tolerance)
    close(svd.kl(layer), plain.kl(layer, own))
    close(x.grad, wide.grad, tolerance)
    for name, values in layer.named_parameters():
        close(values.grad, own[name].grad, tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_method_matches(method, training, device):
    check(svd.Linear(19, 7, method=method).train(training), torch.randn(5, 19), device)
    layer = svd.Conv2d(4, 6, (2, 3), padding=(0, 1), groups=2, method=method)
    check(layer.train(training), torch.randn(3, 4, 5, 6), device)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_convolution_matches(seed, device):
    draw = random.Random(seed)

    def pair(least, most):
        return draw.randint(least, most), draw.randint(least, most)

    groups, (inputs, outputs) = draw.randint(1, 3), pair(1, 6)
    sizes = (groups * inputs, groups * outputs, pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 2))
    layer = svd.Conv2d(*sizes, groups, seed % 3 > 0)
    check(layer, torch.randn(draw.randint(1, 3), groups * inputs, *pair(7, 15)), device)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_every_padding_matches(padding, mode, device):
    check(
        svd.Conv2d(2, 3, (3, 4), padding=padding, padding_mode=mode),
        torch.randn(2, 2, 6, 7),
        device,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(6),
        lambda: torch.randn(2, 3, 4, 6),
        lambda: torch.randn(6, 5).T,
        lambda: torch.randn(5, 20)[:, 3:9],
        lambda: torch.randn(5, 12)[:, ::2],
        lambda: torch.randn(6).expand(4, 6),
        lambda: torch.randn(0, 6),
        lambda: torch.randn(3, 0, 6),
    ],
)
def test_any_leading_dimensions_and_strides_match(make, device):
    with torch.device(device):
        x = make()
    check(svd.Linear(6, 4), x, device)


@pytest.mark.parametrize("shape", [(2, 5, 5), (0, 2, 5, 5)])
def test_a_lone_image_and_no_image_match(shape, device):
    check(svd.Conv2d(2, 3, 3), torch.randn(shape), device)


def test_channels_last_matches(device):
    layer = svd.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
    check(layer, torch.randn(2, 2, 5, 5).to(memory_format=torch.channels_last), device)


@pytest.mark.parametrize("estimator", ["lrt", "shared", "per-example", "flipout"])
@pytest.mark.parametrize("kind", [svd.Linear, svd.Conv2d])
def test_every_estimator_has_the_right_moments(kind, estimator, device):
    images = kind is svd.Conv2d
    layer = kind(*(3, 2, 2)[: 2 + images], estimator=estimator, threshold=None)
    layer, x = scrambled(layer).to(device), torch.randn((1, 3, 3, 2)[: 2 + 2 * images]).to(device)
    with torch.no_grad():
        samples = torch.cat([layer(x) for _ in range(1500)])
        variance = plain.apply(layer, x * x, layer.log_sigma2.exp())[0]
        assert ((samples.mean(0) - layer.eval()(x)[0]) / variance.sqrt()).abs().max() < 0.11
        assert (samples.var(0) / variance - 1).abs().max() < 0.15


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_large_inputs_and_small_variances(dtype, device):
    layer = svd.Linear(8, 8, bias=False, device=device, initial_spread=-18.0)
    layer.weight.data.zero_()
    svd.set_noise(layer, 1)
    x = torch.full((4, 8), 300.0, device=device)
    with torch.autocast(device, dtype):
        y = layer(x)
    assert y.dtype == dtype
    close(y * 10, layer(x) * 10, 1.5e-2)
    y.float().sum().backward()
    assert layer.log_sigma2.grad.dtype == torch.float32 and layer.log_sigma2.grad.abs().min() > 0


def test_the_gaussian_likelihood_is_the_normal_density():
    likelihood, outputs, targets = (
        svd.GaussianLikelihood(3, 0.5),
        torch.randn(7, 3),
        torch.randn(7, 3),
    )
    close(
        likelihood(outputs, targets),
        -torch.distributions.Normal(outputs, 0.5).log_prob(targets).sum(1).mean(),
    )
