"""Each method in plain float64 PyTorch.

The noise has no second generator. It is read off the layer itself, by running the same
key on parameters that make the output equal to the noise.
"""

import copy
import math

import torch
from torch.nn import functional

import sparse_vd.torch as svd

METHODS = [
    svd.SparseVD(),
    svd.Dense(),
    svd.BinaryDropout(0.25),
    svd.GaussianDropout(0.2),
    svd.VariationalDropout("independent", "layer", "cubic"),
    svd.VariationalDropout("independent", "unit", "bound"),
    svd.VariationalDropout("independent", "weight", "molchanov"),
    svd.VariationalDropout("correlated", "layer", "bound"),
    svd.VariationalDropout("correlated", "unit", "cubic"),
    svd.MeanField(0.7),
]


def scrambled(layer):
    """With enough noise that a mistake in it shows."""
    with torch.no_grad():
        for name, values in layer.named_parameters():
            values.normal_(0 if name in ("weight", "bias") else -3, 0.6)
    return layer


def close(got, want, tolerance=2e-5):
    want = want.detach().cpu().double()
    scale = max(float(want.abs().max()), 1.0) if want.numel() else 1.0
    torch.testing.assert_close(
        got.detach().cpu().double(), want, rtol=tolerance, atol=tolerance * scale
    )


def apply(layer, x, weights):
    if isinstance(layer, svd.Conv2d):
        return layer._conv_forward(x, weights, None)
    return functional.linear(x, weights)


def per_channel(layer, values):
    return values.view(-1, 1, 1) if isinstance(layer, svd.Conv2d) else values


def on_units(method):
    return hasattr(method, "rate") or getattr(method, "noise", "") == "correlated"


def variances(layer, own):
    if "log_sigma2" in own:
        return own["log_sigma2"].exp()
    if "rho" in own:
        return functional.softplus(own["rho"]) ** 2
    alpha = own["log_alpha"].exp()
    return (
        alpha.view(-1, *[1] * (own["weight"].dim() - 1)) * own["weight"] ** 2
        if alpha.dim() == 1
        else alpha * own["weight"] ** 2
    )


def probed(layer, x):
    """The layer's standard noise under its fixed key: of its inputs, or of its outputs and bias."""
    if on_units(layer.method):
        width = x.shape[-3] if isinstance(layer, svd.Conv2d) else x.shape[-1]
        sizes = (width, width, 1) if isinstance(layer, svd.Conv2d) else (width, width)
        probe = type(layer)(*sizes, bias=False, method=layer.method, initial_spread=0.0)
        probe.weight.data = torch.eye(width).view_as(probe.weight)
        probe.noise = layer.noise
        return probe(torch.ones(x.shape)).detach().double()
    probe = copy.deepcopy(layer).cpu()
    own = {name: values.detach().double() for name, values in probe.named_parameters()}
    if "bias_rho" in own:
        probe.bias.data.zero_()
    # With no input there is only the bias's noise.
    bias = probe(torch.zeros(x.shape)).detach().double()
    ones = torch.ones(x.shape)
    mean = apply(layer, ones.double(), masked(layer, own))
    deviation = apply(layer, ones.double(), variances(layer, own)).sqrt()
    xi = torch.where(deviation > 0, (probe(ones).detach() - bias - mean) / deviation, 0)
    return xi, bias / per_channel(
        layer, functional.softplus(own["bias_rho"])
    ) if "bias_rho" in own else None


def masked(layer, own):
    if "log_sigma2" not in own:
        return own["weight"]
    return own["weight"] * (own["log_sigma2"] - own["weight"].square().log() < layer.threshold)


def output(layer, own, x):
    """`own` has the layer's parameters in float64, by name."""
    method, bias = layer.method, per_channel(layer, own["bias"]) if "bias" in own else 0
    if not layer.training or method.name == "dense":
        return apply(layer, x, masked(layer, own)) + bias
    if on_units(method):
        factors = probed(layer, x)
        if "log_alpha" in own:
            factors = 1 + (factors - 1) * per_channel(layer, (own["log_alpha"] / 2).exp())
        return apply(layer, x * factors, own["weight"]) + bias
    xi, bias_xi = probed(layer, x)
    if bias_xi is not None:
        bias = bias + per_channel(layer, functional.softplus(own["bias_rho"])) * bias_xi
    return (
        apply(layer, x, masked(layer, own))
        + bias
        + (apply(layer, x * x, variances(layer, own)) + 1e-300).sqrt() * xi
    )


def molchanov(log_alpha):
    return 0.63576 * torch.sigmoid(-1.87320 - 1.48695 * log_alpha) + 0.5 * functional.softplus(
        -log_alpha
    )


def kl(layer, own):
    method = layer.method
    if method.name == "sparse-vd":
        return molchanov(own["log_sigma2"] - own["weight"].square().log()).sum()
    if method.name == "mean-field":
        prior = torch.distributions.Normal(0.0, method.prior_scale)
        pairs = [
            (own[mean], own[rho])
            for mean, rho in [("weight", "rho"), ("bias", "bias_rho")]
            if mean in own
        ]
        return sum(
            torch.distributions.kl_divergence(
                torch.distributions.Normal(mean, functional.softplus(rho)), prior
            ).sum()
            for mean, rho in pairs
        )
    if "log_alpha" not in own:
        return own["weight"].new_zeros(())
    log_alpha, alpha = own["log_alpha"], own["log_alpha"].exp()
    each = {
        "molchanov": molchanov(log_alpha),
        "bound": (0.5772156649 + math.log(2) - log_alpha) / 2,
        "cubic": 0.672395
        - log_alpha / 2
        - 1.16145124 * alpha
        + 1.50204118 * alpha**2
        - 0.58629921 * alpha**3,
    }[method.kl]
    inputs = getattr(layer, "in_channels", own["weight"].shape[1])
    return each.mean() * (inputs if on_units(method) else own["weight"].numel())
