"""Subnetwork Laplace on any model."""

import copy
import functools
import io
import math

import pytest
import torch
from plain import close
from torch import nn
from torch.nn import functional

import sparse_vd.torch as svd


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2), (1, 2), padding_mode="reflect")
        self.inner = nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x).relu_()
        return self.head((x + functional.gelu(self.norm(self.inner(x)))).mean((2, 3)))


class Tokens(nn.Module):
    """Its rows lie in three orders, and one layer is called twice."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.head = nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.mix = nn.Conv1d(4, 4, 3)

    def forward(self, x):
        x = self.first(x.flatten(1, 2).transpose(0, 1)).tanh_().transpose(0, 1)
        x = self.twice(self.twice(x.reshape(-1, 4)).tanh()).view(len(x), -1, 4)
        return self.head(self.mix(x.transpose(1, 2)).mean(2))


class Shared(nn.Module):
    """One layer's rows belong to no example."""

    def __init__(self):
        super().__init__()
        self.queries, self.keys = nn.Linear(2, 3), nn.Linear(50, 3)

    def forward(self, x):
        constant = torch.arange(14.0).view(7, 2).to(x) / 10
        return self.keys(x.flatten(1)) * self.queries(constant).tanh().sum(0)


def jacobian(model, x):
    """[examples, outputs, parameters], in float64."""
    double = copy.deepcopy(model).cpu().double().eval()
    parameters = {name: own for name, own in double.named_parameters() if "norm" not in name}

    def outputs(values):
        return torch.func.functional_call(double, values, (x.cpu().double(),))

    parts = torch.func.jacrev(outputs)(parameters).values()
    return outputs(parameters).detach(), torch.cat([part.flatten(2) for part in parts], 2).detach()


def hessians(likelihood, outputs):
    if likelihood == "categorical":
        p = outputs.softmax(1)
        return p.diag_embed() - p[:, :, None] * p[:, None]
    if likelihood == "bernoulli":
        return (outputs.sigmoid() * (-outputs).sigmoid()).diag_embed()
    return torch.full_like(outputs, 1 / 0.3**2).diag_embed()


@pytest.mark.parametrize("make", [Residual, Tokens, Shared])
@pytest.mark.parametrize(
    "likelihood", ["categorical", "bernoulli", svd.GaussianLikelihood(3, 0.3)], ids=str
)
def test_it_matches_explicit_jacobians_in_float64(make, likelihood, device):
    model, x, new = make().to(device), torch.randn(40, 2, 5, 5), torch.randn(7, 2, 5, 5)
    posterior = svd.laplace(model, x.split(7), likelihood, size=45, prior_precision=0.5)
    assert model.training

    outputs, whole = jacobian(model, x)
    curvature = torch.einsum("nap,nab,nbq->pq", whole, hessians(likelihood, outputs), whole)
    diagonal = curvature.diag()
    merits = torch.where(diagonal >= 1, 1 / diagonal, -1 / diagonal)
    chosen = merits.topk(45).indices.sort().values
    assert posterior.indices.tolist() == chosen.tolist()
    precision = curvature[chosen][:, chosen] + 0.5 * torch.eye(45)
    close(posterior.precision(), precision, 1e-4)

    outputs, rows = jacobian(model, new)
    rows = rows[:, :, chosen]
    variances = torch.einsum("nap,pq,naq->na", rows, precision.inverse(), rows)
    prediction = posterior.predict(new)
    logits = outputs / (1 + math.pi / 8 * variances).sqrt()
    if likelihood == "categorical":
        close(prediction.mean, logits.softmax(1), 1e-4)
    elif likelihood == "bernoulli":
        close(prediction.mean, logits.sigmoid(), 1e-4)
    else:
        close(prediction.mean, outputs, 1e-4)
        torch.testing.assert_close(
            prediction.model_variance.cpu().double(), variances, rtol=1e-3, atol=1e-12
        )


class Padded(nn.Module):
    def __init__(self, wrap=lambda encoder, *arguments: encoder(*arguments)):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder, self.wrap = nn.TransformerEncoder(layer, 2), wrap

    def forward(self, x):
        is_padding = torch.tensor([False, False, True]).expand(len(x), 3)
        return self.wrap(self.encoder, x, None, is_padding)[:, 0]


def test_it_follows_fast_paths_and_checkpoints_and_refuses_a_model_with_no_gradients():
    model, x = Padded(), torch.randn(5, 3, 4)
    want = svd.laplace(model, x, size=20, prior_precision=1.0).precision()
    model.wrap = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    close(svd.laplace(model, x, size=20, prior_precision=1.0).precision(), want)
    model.wrap = torch.no_grad()(lambda encoder, *arguments: encoder(*arguments))
    with pytest.raises(ValueError, match="no gradient reaches"):
        svd.laplace(model, x, prior_precision=1.0)


def labelled(rows):
    x = torch.randn(rows, 3)
    return x, (x[:, 0] + torch.randn(rows) > 0).long()


def memoriser(x, y):
    model = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 2))
    adam = svd.Adam(model, lr=0.05)
    for _ in range(150):
        adam.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        adam.step()
    return model


@pytest.mark.parametrize("select", ["variance", "magnitude", "last-layer", "kept"])
def test_on_a_chain_it_matches_the_command_line(select, command, tmp_path):
    x, y = labelled(50)
    model = svd.convert(memoriser(x, y), initial_spread=-4.0)
    rows = [
        ",".join(map(str, [*row, int(label)])) for row, label in zip(x.tolist(), y, strict=True)
    ]
    table, saved, fitted = (tmp_path / name for name in ("t.csv", "model", "posterior"))
    table.write_text("\n".join(["a,b,c,target", *rows]))
    svd.save(model, saved, features=["a", "b", "c"])
    options = "--size", 30, "--select", select, "--test-data", table
    report = command("laplace", saved, "--data", table, "--out", fitted, *options)
    want = command("eval", fitted, "--data", table)

    posterior = svd.laplace(model, (x, y), size=30, select=select)
    assert posterior.prior_precision == pytest.approx(report["prior_precision"], rel=1e-3)
    got = posterior.predict(x).metrics(y)
    assert got == pytest.approx({name: want[name] for name in got}, rel=1e-3)


def test_the_default_prior_does_no_harm_and_validation_does_good():
    x, y = labelled(40)
    model, test = memoriser(x, y), labelled(500)
    point = svd.predict(model, test, 0).metrics()["nll"]
    default = svd.laplace(model, (x, y), size=60)
    tuned = svd.laplace(model, iter([(x, y)]), size=60, validation=labelled(200))
    assert default.predict(test).metrics()["nll"] <= point + 0.01
    assert tuned.predict(test).metrics()["nll"] < min(0.6, point / 2)


def test_validation_finds_a_regressions_noise():
    model, likelihood = nn.Linear(3, 1), svd.GaussianLikelihood(1, scale=0.01)
    x = torch.randn(400, 3)
    y = (model(x) + 0.5 * torch.randn(400, 1)).detach()
    posterior = svd.laplace(model, x, likelihood, validation=(x, y))
    assert posterior.predict(x).noise_variance[0, 0] == pytest.approx(0.25, rel=0.2)


def test_swag_finds_the_weights_that_move():
    model, x = nn.Linear(3, 1, bias=False), torch.randn(64, 3) * torch.tensor([1.0, 0.0, 1.0])
    batches = list(zip(x.split(8), torch.randn(64).split(8), strict=True))
    options = {"size": 2, "select": "swag", "prior_precision": 1.0}
    posterior = svd.laplace(model, batches, svd.GaussianLikelihood(1), **options)
    assert posterior.indices.tolist() == [0, 2]


def test_a_posterior_comes_back_from_its_state():
    model, x = Residual(), torch.randn(20, 2, 5, 5)
    posterior = svd.laplace(model, x, size=30, validation=(x, torch.randint(3, (20,))))
    stream = io.BytesIO()
    torch.save(posterior.state_dict(), stream)
    state = torch.load(io.BytesIO(stream.getvalue()))
    restored = svd.Laplace(model)
    restored.load_state_dict(state)
    with torch.inference_mode():
        assert torch.equal(restored.predict(x.clone()).mean, posterior.predict(x).mean)
    with pytest.raises(ValueError, match="other weights"):
        svd.Laplace(Residual()).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 10**6}, "a subnetwork of 1000000 weights"),
        ({"select": "kept"}, "only a model of Sparse VD"),
        ({"select": "best"}, "one of variance"),
        ({"select": [3, 3]}, "distinct indices"),
        ({"prior_precision": 0.0}, "must be positive"),
        ({"prior_precision": None}, "needs targets"),
    ],
)
def test_misuse_names_its_cause(options, cause):
    with pytest.raises((ValueError, MemoryError), match=cause):
        svd.laplace(
            nn.Linear(1000, 1000), torch.ones(2, 1000), **{"prior_precision": 1.0} | options
        )
