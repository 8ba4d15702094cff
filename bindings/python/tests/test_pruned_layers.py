"""Pruning a model that is no chain: its layers, its batch norms and its state."""

import copy
import pickle

import pytest
import torch
from plain import close
from torch import nn

import sparse_vd.torch as svd


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 40, 5, 2, 2, bias=False), nn.BatchNorm2d(40))
        self.conv = nn.Conv2d(40, 40, 3, padding=1, padding_mode="reflect", groups=2)
        self.norm = nn.BatchNorm2d(40, affine=False)
        self.head = nn.Sequential(nn.Linear(40, 90), nn.BatchNorm1d(90), nn.ReLU())

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.norm(self.conv(x))
        return self.head(x.mean((2, 3)))


@torch.no_grad()
def thinned(model, sparsity):
    model = svd.convert(model).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, svd.Layer):
            module.log_sigma2.masked_fill_(torch.rand_like(module.weight) < sparsity, 10)
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in module.state_dict().values():
                if values.is_floating_point():
                    values.uniform_(0.5, 1.5)
    return model


def norms(model):
    return sum(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize("sparsity", [0.0, 0.97, 1.0])
def test_a_residual_network_keeps_its_outputs_on_any_image(sparsity, device):
    model = thinned(Residual(), sparsity).to(device)
    small = svd.prune(model)
    assert norms(small) == 0 and norms(svd.prune(model, fold_batch_norms=False)) == 3
    assert ("values" in small.conv.state_dict()) == (sparsity > 0)
    assert small.conv.kept() == model.conv.kept() and small.conv.kernel_size == (3, 3)
    for other in small, copy.deepcopy(small), pickle.loads(pickle.dumps(small)):
        for shape in (1, 3, 9, 30), (11, 3, 14, 13), (0, 3, 8, 8):
            x = torch.randn(shape, device=device)
            close(other(x), model(x))
            close(other(x.contiguous(memory_format=torch.channels_last)), model(x))


@pytest.mark.parametrize(("saved", "fresh"), [(0.97, 0.0), (0.0, 0.97), (0.97, 0.95)])
def test_a_state_loads_before_any_call_whatever_its_sparsity(saved, fresh):
    model, x = thinned(Residual(), saved), torch.randn(2, 3, 8, 8)
    state = svd.prune(model).state_dict()
    other = svd.prune(thinned(Residual(), fresh))
    other.load_state_dict(state)
    close(other(x), model(x))
    with pytest.raises(RuntimeError, match=r"conv: .*do not fit"):
        other.load_state_dict(state | {"conv.bias": torch.zeros(3)})
    close(other(x), model(x))


def test_a_pruned_layer_follows_its_models_type_and_order():
    model, x = thinned(Residual(), 0.97), torch.randn(2, 3, 8, 8)
    small = svd.prune(model, fold_batch_norms=False).to(memory_format=torch.channels_last)
    close(small.conv.weight, model.conv.masked_weight(), 0)
    assert small.conv(torch.randn(2, 40, 4, 4)).is_contiguous(memory_format=torch.channels_last)
    close(small.double()(x.double()), model(x))
    y = small.bfloat16()(x.bfloat16())
    assert y.dtype == small.conv.weight.dtype == torch.bfloat16
    close(y, model(x), 0.05)


def test_a_pruned_network_compiles_with_no_break():
    model, x = thinned(Residual(), 0.97), torch.randn(2, 3, 8, 8)
    close(torch.compile(svd.prune(model), fullgraph=True, backend="aot_eager")(x), model(x))


class Pair(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), wiring

    def forward(self, x):
        return self.wiring(self.conv, self.norm, x)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda conv, norm, x: (y := conv(x)) + norm(y),
        lambda conv, norm, x: norm(conv(x)) + conv(x),
        lambda conv, norm, x: norm(conv(x)) + norm(x),
        lambda conv, norm, x: norm(conv(x).relu_()),
        lambda conv, norm, x: norm(conv(x)) + conv.bias.sum(),
        lambda conv, norm, x: norm(conv(x)) + norm.running_mean.sum(),
        lambda conv, norm, x: norm(conv(x)) if x.sum() > 1e9 else conv(x),
    ],
)
def test_a_norm_stays_unless_it_alone_follows_its_layer(wiring):
    model, x = thinned(Pair(wiring), 0.5), torch.randn(2, 4, 3, 3)
    small = svd.prune(model)
    assert norms(small) == 1
    close(small(x), model(x))


def test_a_norm_that_an_option_skips_stays():
    class Optional(Pair):
        def forward(self, x, scale=None):
            return self.conv(x) if scale is None else scale * self.norm(self.conv(x))

    model, x = thinned(Optional(None), 0.5), torch.randn(2, 4, 3, 3)
    close(svd.prune(model)(x), model(x))


def test_a_hook_keeps_what_it_sees_and_an_untraceable_parent_is_searched():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(
                nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(2)
            )

        def forward(self, x):
            self.last = x
            return self.parts[int(x.sum() > 1e9)](self.parts[1](x))

    model, x, seen = thinned(Branching(), 0.5), torch.randn(2, 4, 3, 3), []
    model.parts[0][0].register_forward_hook(lambda _module, _x, y: seen.append(y))
    small = svd.prune(model)
    assert norms(small) == 1 and not seen and not hasattr(small, "last")
    close(small(x), model(x))
    close(*seen)


def test_a_norm_over_another_dimension_is_refused_once_folded():
    model, x = thinned(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), 0), torch.randn(2, 3, 3)
    with pytest.raises(ValueError, match="fold_batch_norms=False"):
        svd.prune(model)(x)
    close(svd.prune(model, fold_batch_norms=False)(x), model(x))


def test_a_chain_of_convolutions_takes_any_image(device):
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 2, 3, padding=1)]
    model = thinned(nn.Sequential(*layers), 0.7).to(device)
    model[0].log_sigma2[:, 1] = 10
    small = svd.prune(model)
    assert isinstance(small, svd.Pruned)
    for side in 4, 5, 12, 6, 7, 9, 5, 4:
        x = torch.randn(2, 3, side, side + 1, device=device)
        close(small(x), model(x))
    with pytest.raises(ValueError, match="takes"):
        small(torch.randn(2, 4, 9, 9, device=device))
