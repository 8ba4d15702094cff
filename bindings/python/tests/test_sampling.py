"""`sampling` and `predict`."""

import copy
import math

import pytest
import torch
from plain import METHODS, close
from torch import nn
from torch.nn import functional

import sparse_vd.torch as svd

NOISY = [method for method in METHODS if method != svd.Dense()]


def network(device="cpu", dropout=0.0, **options):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout2d(dropout), nn.Flatten(2)
    tail = nn.Linear(4, 5), nn.Dropout(dropout), nn.Flatten(), nn.Linear(20, 3)
    return svd.convert(nn.Sequential(*layers, *tail), **options).to(device)


def unit_normal(layer):
    """Its one weight is N(1, 1)."""
    layer = svd.convert(layer, initial_spread=0.0)
    svd.weights(layer)[0].theta.data.fill_(1)
    return layer


class Through(nn.Module):
    def __init__(self, layer, route):
        super().__init__()
        self.layer, self.route = layer, route

    def forward(self, x):
        return self.route(self.layer, x).reshape(len(x), -1).mean(1)


@pytest.mark.parametrize(
    ("make", "route"),
    [
        (lambda: nn.Conv2d(1, 1, 1, bias=False), lambda f, x: f(x.view(-1, 1, 6, 6))),
        (lambda: nn.Conv3d(1, 1, 1, bias=False), lambda f, x: f(x.view(-1, 1, 4, 3, 3))),
        (lambda: nn.Linear(1, 1, bias=False), lambda f, x: f(x[..., None])),
        (lambda: nn.Linear(1, 1, bias=False), lambda f, x: f(x.view(-1, 1))),
        (lambda: nn.Linear(1, 1, bias=False), lambda f, x: (f(x[:, :1]) + f(x[:, :1])) / 2),
        (lambda: nn.Linear(1, 1, bias=False), lambda f, x: f(x[:, :1])),
    ],
    ids=["positions", "sampled", "tokens", "flattened", "twice", "once"],
)
def test_a_weight_that_meets_many_inputs_keeps_its_variance(make, route, device):
    model, x = Through(unit_normal(make()), route).to(device), torch.ones(2, 36).to(device)
    prediction = svd.predict(model, x, 400, svd.GaussianLikelihood(1, scale=0.5))
    assert (prediction.mean - 1).abs().max() < 0.2
    assert (prediction.model_variance - 1).abs().max() < 0.25
    close(prediction.noise_variance, torch.full((2, 1), 0.25))
    with svd.sampling(model), torch.no_grad():
        assert abs(torch.stack([model(x)[0] for _ in range(400)]).var() - 1) < 0.25


def test_each_sample_has_a_bias_of_its_own(device):
    layer = svd.Linear(2, 2, method="mean-field", initial_spread=-30.0).to(device)
    layer.bias_rho.data.fill_(math.log(math.e - 1))
    for model in layer, nn.Sequential(nn.Dropout(), layer):
        prediction = svd.predict(model, torch.zeros(3, 2), 400, svd.GaussianLikelihood(2))
        assert (prediction.model_variance - 1).abs().max() < 0.25


@pytest.mark.parametrize("method", [*NOISY, svd.Dense()], ids=str)
def test_a_numbered_draw_is_one_function(method, device):
    model = network(device, 0.3 * (method in METHODS[:2]), method=method, initial_spread=-2.0)
    x, order = torch.randn(6, 2, 4, 4).to(device), torch.randperm(6)
    generator = torch.get_rng_state()
    with svd.sampling(model, draw=7):
        whole = model(x)
        close(model(x[order]), whole[order])
    with svd.sampling(model, draw=7):
        close(torch.cat([model(one) for one in x.split(1)]), whole)
    with svd.sampling(model, draw=8):
        assert (model(x) - whole).abs().max() > 1e-3
    assert torch.equal(torch.get_rng_state(), generator)


class DropPath(nn.Module):
    drop_rate = 0.5

    def forward(self, x):
        if not self.training:
            return x
        return x + x * x.new_empty(len(x), 1).bernoulli_(1 - self.drop_rate)


def test_a_numbered_draw_shares_every_kind_of_mask_and_runs_in_parts():
    model = nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3), nn.AlphaDropout(0.3), DropPath())
    x = torch.randn(20, 200)
    with svd.sampling(model, draw=1):
        close(model(x.flip(0)).flip(0), model(x))
        close(model[3](model[2](model[1](model[0](x)))), model(x))
        assert not torch.equal(model[0](x), model[1](x))


def test_a_loaders_batch_is_a_pair_and_a_ruled_out_class_has_no_share():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(1, 3)), torch.randn(5, 1)
    model[1].bias.data[0] = -math.inf
    prediction = svd.predict(model, [x, torch.ones(5, dtype=torch.long)], 10)
    assert prediction.mean[:, 0].tolist() == [0] * 5 and prediction.mutual_information.min() > 0


@pytest.mark.parametrize("fails", [False, True])
def test_modes_buffers_hooks_and_the_generator_stay_as_they_were(fails):
    model, x = network(dropout=0.5), torch.randn(6, 2 + fails, 4, 4)
    model[4].eval()
    svd.set_noise(model, 1)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    try:
        with svd.sampling(model, draw=1):
            assert model[2].training and not model[1].training
            model(x)
        assert svd.predict(model, x, 5).mutual_information.min() > 0
    except ValueError:
        assert fails
    assert [layer.training for layer in model] == [index != 4 for index in range(8)]
    assert not any(own._forward_hooks or own._forward_pre_hooks for own in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(functional.dropout(x, 0.5, self.training, inplace=True)).mean(1)


@pytest.mark.parametrize(
    "make", [Functional, lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)]
)
def test_torchs_dropout_is_found_wherever_it_is(make):
    model, x = nn.Sequential(make(), nn.Flatten()).eval(), torch.randn(5, 3, 4)
    before = x.clone()
    assert svd.predict(model, x, 10).model_variance.min() > 0
    assert torch.equal(x, before)


def test_the_moments_and_the_metrics_are_those_of_the_samples():
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
    x, y, samples = torch.randn(20, 4), torch.randint(3, (20,)), []
    model.register_forward_hook(lambda _module, _x, logits: samples.append(logits.softmax(1)))
    prediction = svd.predict(model, x, 30)
    stacked = torch.stack(samples)
    close(prediction.mean, stacked.mean(0))
    close(prediction.model_variance, stacked.var(0, correction=0))
    entropy = torch.special.entr(stacked.mean(0)).sum(1)
    close(prediction.mutual_information, entropy - torch.special.entr(stacked).sum(2).mean(0))
    metrics = prediction.metrics(y)
    close(torch.tensor(metrics["nll"]), functional.nll_loss(stacked.mean(0).log(), y))
    assert metrics == pytest.approx(svd.predict(model, (x, y), 30).metrics())


@pytest.mark.parametrize("likelihood", ["bernoulli", svd.GaussianLikelihood(1, 0.5)], ids=str)
def test_a_loader_gives_what_its_tensors_do(likelihood):
    model, x, y = nn.Linear(4, 1), torch.randn(20, 4), torch.randint(2, (20,))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)
    whole, batched = (svd.predict(model, data, 0, likelihood) for data in (x, loader))
    close(batched.mean, whole.mean)
    assert batched.metrics() == pytest.approx(whole.metrics(y), rel=1e-5)
    logits = model(x)[:, 0]
    if likelihood == "bernoulli":
        want = functional.binary_cross_entropy_with_logits(logits, y.float())
    else:
        want = likelihood(logits[:, None], y[:, None].float())
    assert whole.metrics(y)["nll"] == pytest.approx(want.item(), rel=1e-5)


def test_it_agrees_with_the_command_line(command, tmp_path):
    model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 2))
    model = svd.convert(model, method="mean-field", initial_spread=-1.0)
    x, y = torch.randn(30, 2), torch.arange(30) % 2
    rows = [f"{a},{b},{label}" for (a, b), label in zip(x.tolist(), y.tolist(), strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,target", *rows]))
    svd.save(model, tmp_path / "model", features=["a", "b"])
    want = command("eval", tmp_path / "model", "--data", tmp_path / "t.csv", "--samples", 3000)
    got = svd.predict(model, x, 1000).metrics(y)
    assert got.keys() <= want.keys() and got["nll"] == pytest.approx(want["nll"], abs=0.02)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: svd.predict(nn.Sequential(nn.Dropout(0.0), nn.Linear(4, 2)), x), "nothing to"),
        (lambda x: svd.sampling(nn.Linear(4, 2)).__enter__(), "nothing to sample"),
        (lambda x: svd.predict(svd.Linear(4, 2), x[None]), r"is \[1, 5, 2\]"),
        (lambda x: svd.predict(svd.convert(nn.GRU(4, 2)), x), "a tuple, not one tensor"),
        (lambda x: svd.predict(svd.Linear(4, 1), x), '"bernoulli"'),
        (lambda x: svd.predict(svd.Linear(4, 2), x, 2, svd.GaussianLikelihood(3)), "2 outputs"),
        (lambda x: svd.predict(svd.Linear(4, 2), x, -1), "not -1"),
        (lambda x: svd.predict(svd.Linear(4, 2), x * math.nan), "hold NaN"),
        (lambda x: svd.predict(svd.Linear(4, 2), x[:0]), "no examples"),
        (lambda x: svd.predict(svd.Linear(4, 2), x).metrics(torch.arange(5)), "a label 2"),
        (lambda x: svd.predict(svd.Linear(4, 2), x).metrics(), "no targets"),
    ],
)
def test_misuse_names_its_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(torch.randn(5, 4))
