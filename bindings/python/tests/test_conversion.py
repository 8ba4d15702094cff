"""What `convert` and `prune` must keep, and what must raise rather than give another result."""

import copy
import io

import pytest
import torch
from plain import close
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import sparse_vd.torch as svd


def two_and_three():
    layer = svd.Linear(2, 1, bias=False).eval()
    layer.weight.data = torch.tensor([[2.0, 3.0]])
    return layer


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    return layer


def loss_after_training(model, rate, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 8, generator=generator).to(device)
    adam = torch.optim.Adam(model.to(device).parameters(), rate)
    for _ in range(60):
        adam.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        adam.step()
    return nn.functional.cross_entropy(model.eval()(x), x[:, :3].argmax(1)).item()


@pytest.mark.parametrize("rate", [1e-2, 1e-4])
@pytest.mark.parametrize(
    "make",
    [
        lambda: svd.convert(zeroed(nn.Linear(8, 3, bias=False))),
        lambda: svd.convert(zeroed(nn.Linear(8, 3, bias=False)), threshold=None),
        lambda: zeroed(svd.Linear(8, 3, bias=False)),
    ],
)
def test_a_zero_start_learns_as_the_plain_layer_does(make, rate, device):
    chance = torch.tensor(3.0).log().item()
    plain = loss_after_training(zeroed(nn.Linear(8, 3, bias=False)), rate, device)
    assert chance - loss_after_training(make(), rate, device) > 0.95 * (chance - plain)


def test_converting_changes_no_output(device):
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Flatten(), nn.Linear(32, 50)).to(device).eval()
    model[2].weight.data *= torch.logspace(-8, 0, 50, device=device)[:, None]
    model[2].bias.data.zero_()
    x = torch.randn(5, 2, 4, 4).to(device)
    converted = svd.convert(copy.deepcopy(model))
    close(converted(x) / model(x).abs().amax(0), model(x) / model(x).abs().amax(0), 1e-4)
    assert svd.compression(converted) == 1


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: make_fx(model, pre_dispatch=True)(x),
        lambda model, x: torch.onnx.export(model, x, io.BytesIO(), dynamo=False),
        lambda model, x: torch.func.vmap(model)(x[None]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_no_tracer_takes_a_pruned_model_for_a_constant(trace):
    with pytest.raises(NotImplementedError, match="constant"):
        trace(svd.prune(two_and_three()), torch.ones(1, 2))


@pytest.mark.parametrize("finish", [lambda layer: layer, svd.prune], ids=["whole", "pruned"])
@pytest.mark.filterwarnings("ignore")
def test_forward_mode_is_refused(finish):
    model, x = finish(two_and_three()), torch.ones(1, 2)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(model, (x,), (x,))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jacfwd(model)(x)
    refusal = pytest.raises(NotImplementedError, match="forward-mode")
    with refusal, torch.no_grad(), forward_ad.dual_level():
        model(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("hooked", ["0", "1", ""])
def test_hooks_outlive_convert_and_prune_and_are_never_dropped_from_a_file(hooked, tmp_path):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU(), nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(2), model[2].weight.data.fill_(1)
    handle = model.get_submodule(hooked).register_forward_hook(lambda _module, _x, y: 10 * y)
    model, x = svd.convert(model).eval(), torch.ones(1, 1)
    assert model(x) == 20 and svd.prune(model)(x) == 20
    with pytest.raises(ValueError, match="hooks"):
        svd.save(model, tmp_path / "model")
    handle.remove()
    assert model(x) == 2


def test_a_subclass_with_its_own_forward_is_not_pruned_as_its_base():
    class Doubled(svd.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    layer, x = Doubled(3, 2).eval(), torch.ones(1, 3)
    close(svd.prune(layer)(x), layer(x))


def test_a_layer_that_is_read_out_of_sight_is_not_counted_as_compressed():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.called(x) @ self.read.get_parameter("weight")

    model = svd.convert(Parent()).eval()
    model.read.log_sigma2.data.fill_(20)
    model(torch.ones(1, 4))
    with pytest.warns(UserWarning, match="not counted as converted.*: read"):
        assert svd.compression(model) == 1
    assert svd.summary(model).rows[1].note == "not converted: never called"


def test_a_half_precision_models_spreads_train(device):
    model = svd.convert(nn.Linear(4, 4)).to(device).bfloat16()
    before, adam = model.log_sigma2.clone(), torch.optim.Adam(model.parameters())
    for _ in range(20):
        adam.zero_grad()
        (model(torch.ones(1, 4, device=device).bfloat16()).sum() * 0 + svd.kl(model)).backward()
        adam.step()
    assert model.weight.dtype == torch.bfloat16 and (model.log_sigma2 > before).all()
    frozen = svd.Linear(2, 2)
    frozen.load_state_dict(
        {key: own.half() for key, own in frozen.state_dict().items()}, assign=True
    )
    with pytest.raises(TypeError, match="keep it in float32"):
        frozen(torch.ones(1, 2))


def test_mean_fields_kl_goes_on_rising_as_its_scale_underflows(device):
    layer = svd.Linear(1, 1, bias=False, method="mean-field").to(device)
    layer.weight.data.fill_(0.5), layer.rho.data.fill_(-100)
    layer.kl().backward()
    assert layer.kl().item() == pytest.approx(99.625) and layer.rho.grad.item() == pytest.approx(-1)


@pytest.mark.parametrize(
    "other",
    [
        lambda parameters: torch.optim.AdamW(parameters),
        lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
        lambda parameters: torch.optim.Adam(parameters, maximize=True),
    ],
)
def test_the_state_of_another_rule_is_refused(other):
    layer = svd.Linear(2, 1)
    with pytest.raises(ValueError, match="Adam has no"):
        svd.Adam(layer).load_state_dict(other(layer.parameters()).state_dict())
