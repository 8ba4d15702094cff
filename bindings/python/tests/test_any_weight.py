"""`convert` on weights that are not a plain `Linear`'s or `Conv2d`'s, and the ways back."""

import copy
import io

import pytest
import torch
from plain import close
from torch import nn
from torch.nn import functional

import sparse_vd.torch as svd


class First(nn.Module):
    """The first result of a module that takes its input this many times."""

    def __init__(self, inner, copies=1):
        super().__init__()
        self.inner, self.copies = inner, copies

    def forward(self, x):
        return self.inner(*[x] * self.copies)[0]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.direct = nn.Linear(4, 4)
        self.looped = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        x = self.direct(x) @ self.direct.weight
        for layer in self.looped:
            x = functional.linear(x, layer.weight)
        return x


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.holder = nn.Module()
        self.holder.layer = nn.Linear(4, 4)

    def forward(self, x):
        layer = self.holder.layer
        return layer(x) @ layer.weight


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.hidden = nn.Embedding(12, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 12, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        return self.head(self.hidden(self.words(x.abs().long())))


MODULES = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), (2, 4, 9)),
    "circular": (lambda: nn.Conv1d(4, 6, 2, padding="same", padding_mode="circular"), (4, 9)),
    "conv3d": (lambda: nn.Conv3d(4, 3, 2), (2, 4, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 2), (2, 4, 3, 3)),
    "attention": (lambda: First(nn.MultiheadAttention(4, 2, batch_first=True), 3), (2, 3, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (2, 3, 4)),
    "lstm": (lambda: First(nn.LSTM(4, 4, 2, bidirectional=True)), (3, 2, 4)),
    "cell": (lambda: First(nn.GRUCell(4, 4), 2), (2, 4)),
    "reader": (Reader, (2, 4)),
    "aliased": (Aliased, (2, 4)),
    "subclass": (lambda: Doubled(4, 3), (2, 4)),
    "tied": (Tied, (2, 3)),
}


def converted(name, device, **options):
    make, shape = MODULES[name]
    plain = make().to(device).eval()
    model = svd.convert(copy.deepcopy(plain), embeddings=True, **options)
    return plain, model, 3 * torch.randn(shape).to(device)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.filterwarnings("error")
def test_every_weight_is_masked_on_every_way_out(name, device, tmp_path):
    plain, model, x = converted(name, device)
    fresh = copy.deepcopy(plain)
    with torch.no_grad():
        close(model(x), plain(x))
        matrices = {key: own for key, own in plain.named_parameters() if own.dim() > 1}
        assert [weight.name for weight in svd.weights(model)] == list(matrices)
        for weight in svd.weights(model):
            goes = torch.rand(weight.theta.shape).to(device) < 0.8
            weight.log_sigma2[goes] = 20.0
            matrices[weight.name][goes] = 0.0

        stream = io.BytesIO()
        torch.save(model, stream)
        pickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
        svd.save_state(model, tmp_path / "state")
        svd.load_state(fresh, tmp_path / "state")
        for result in model, pickled, svd.prune(model), svd.to_plain(model), fresh:
            close(result(x), plain(x))
    for got, want in zip(svd.to_plain(model).modules(), plain.modules(), strict=True):
        assert type(got) is type(want) and vars(got).keys() == vars(want).keys()
    assert svd.to_plain(model).state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("name", MODULES)
def test_every_weight_has_noise_and_gradients_in_training(name, device):
    _, model, x = converted(name, device, initial_spread=-6.0)
    y = model.train()(x)
    assert not torch.equal(y, model(x))
    (y * torch.randn_like(y)).sum().backward()
    assert all(own.theta.grad.any() and own.log_sigma2.grad.any() for own in svd.weights(model))
    copy.deepcopy(model)


@pytest.mark.parametrize(
    ("method", "variance"),
    [
        (svd.SparseVD(), lambda theta, spread: spread.exp()),
        (svd.MeanField(), lambda theta, spread: functional.softplus(spread) ** 2),
        (svd.VariationalDropout(), lambda theta, spread: spread.exp()[:, None] * theta**2),
    ],
    ids=str,
)
def test_a_sampled_weight_and_its_gradients_follow_the_formula(method, variance, device):
    table = nn.Embedding(200, 30).to(device)
    svd.convert(table, embeddings=True, method=method, threshold=None, initial_spread=-1.0)
    [(_, theta, spread, _)] = svd.weights(table)
    sample, g = table(torch.arange(200).to(device)), torch.randn(200, 30).to(device)
    xi = ((sample - theta) / variance(theta, spread).sqrt()).detach()
    assert abs(xi.mean()) < 0.05 and abs(xi.std() - 1) < 0.05
    want = theta + variance(theta, spread).sqrt() * xi
    gradients = (torch.autograd.grad(y, (theta, spread), g) for y in (sample, want))
    for got, expected in zip(*gradients, strict=True):
        close(got, expected, 1e-3)


def test_a_sampled_weight_compiles_with_no_graph_break():
    _, model, x = converted("attention", "cpu", initial_spread=-4.0)
    svd.set_noise(model.train(), 3)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    spreads = [weight.log_sigma2 for weight in svd.weights(model)]
    got, want = (torch.autograd.grad(run(x).square().sum(), spreads) for run in (compiled, model))
    close(torch.cat(got), torch.cat(want))


def test_a_head_that_shares_an_embedding_is_converted_only_with_it():
    with pytest.warns(UserWarning, match="leaves out words.weight = head.weight .an embedding"):
        model = svd.convert(Tied())
    assert type(model.head) is nn.Linear
    assert [row.is_converted for row in svd.summary(model).rows] == [False, True]
    assert "not converted: an embedding" in str(svd.summary(model))

    svd.convert(model, embeddings=True)
    assert model.head.weight is model.words.weight
    assert model.head.log_sigma2 is model.words.weight_noise.log_sigma2
    close(svd.kl(model), model.head.kl() + model.hidden.kl())
    plain = svd.to_plain(model)
    assert plain.head.weight is plain.words.weight


@pytest.mark.filterwarnings("error")
def test_the_user_leaves_layers_out_and_adds_matrices():
    model = Reader()
    model.table = nn.Parameter(torch.randn(3, 4))
    with pytest.raises(ValueError, match="`skip` has 'lopped'"):
        svd.convert(model, skip=["direct", "lopped"])
    assert not svd.weights(model)
    svd.convert(model, skip=["looped.1", model.direct], include="table")
    assert [weight.name for weight in svd.weights(model)] == ["table", "looped.0.weight"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights_are_left_out_and_survive_the_ways_out(tmp_path):
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4)).eval()
    with pytest.warns(UserWarning, match="0.weight_v .a weight is computed from it"):
        svd.convert(model, include="0")
    x = torch.randn(2, 4)
    want = model(x)
    with torch.no_grad():
        close(svd.to_plain(model)(x), want)
        close(svd.prune(model)(x), want)
    nn.utils.parametrizations.weight_norm(model[1])
    with pytest.raises(TypeError, match="`1` are computed"):
        svd.save_state(model, tmp_path / "state")


def test_a_new_method_reaches_every_weight():
    _, model, x = converted("encoder", "cpu")
    svd.convert(model, method="mean-field")
    assert {name.rpartition(".")[2] for name in model.state_dict()} >= {"rho", "bias_rho"}
    assert not any("log_sigma2" in name for name in model.state_dict())
    close(svd.to_plain(model)(x), model(x))


@pytest.mark.parametrize("name", ["conv1d", "cell"])
def test_moped_centres_the_prior_on_the_trained_weights(name, device):
    plain, model, x = converted(name, device, method=svd.MeanField(0.3), moped=0.2)
    close(model(x), plain(x))
    layers = [weight.layer for weight in svd.weights(model)]
    pairs = [pair for own in layers for pair in (own.slots()[:2], own.slots()[2:])]
    want = 0
    for mean, rho in [pair for pair in pairs if pair[1] is not None]:
        centre = mean.detach().clone()
        close(functional.softplus(rho), 0.2 * centre.abs(), 1e-4)
        mean.data += 0.1 * torch.randn_like(mean)
        posterior = torch.distributions.Normal(mean.double(), functional.softplus(rho.double()))
        prior = torch.distributions.Normal(centre.double(), 0.3)
        want = want + torch.distributions.kl_divergence(posterior, prior).sum()
    close(svd.kl(model), want)

    parameters = [own for pair in pairs if pair[1] is not None for own in pair]
    expected = torch.autograd.grad(want, parameters)
    for got, gradient in zip(torch.autograd.grad(svd.kl(model), parameters), expected, strict=True):
        close(got, gradient)
    before = [own.detach().clone() for own in parameters]
    for own in parameters:
        own.grad = torch.zeros_like(own)
    svd.Adam(model, lr=0.01, kl_weight=1.0).step()
    for own, earlier, gradient in zip(parameters, before, expected, strict=True):
        close(earlier - own, 0.01 * gradient.sign(), 1e-4)
