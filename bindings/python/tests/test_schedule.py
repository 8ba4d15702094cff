"""Training to a chosen sparsity."""

import copy

import pytest
import torch
from plain import close
from torch import nn
from torch.nn import functional

import sparse_vd.torch as svd

STEPS = 60


def network(device="cpu"):
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2), nn.Flatten()
    return svd.convert(nn.Sequential(*layers, nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 3))).to(
        device
    )


def train(model, adam, schedule, steps=range(STEPS), run=None):
    device = next(model.parameters()).device
    for step in steps:
        torch.manual_seed(step)
        x = torch.randn(16, 4, 5, 5).to(device)
        loss = functional.cross_entropy((run or model)(x), x[:, :3, 2, 2].argmax(1))
        adam.zero_grad()
        (loss + schedule.penalty()).backward()
        adam.step()
        schedule.step()


def start(model, examples=10_000, **goal):
    adam = torch.optim.AdamW(svd.parameter_groups(model, lr=1e-2))
    return adam, svd.Schedule(model, STEPS, examples, **goal)


def zeros(model):
    plain = svd.to_plain(model).state_dict()
    return torch.cat([plain[weight.name].flatten() == 0 for weight in svd.weights(model)])


@pytest.mark.parametrize(("sparsity", "examples"), [(0.1, 20), (0.5, 20), (0.97, 10_000)])
def test_it_lands_on_the_request_however_hard_the_kl_pulls(sparsity, examples, device):
    model = network(device)
    train(model, *start(model, examples, sparsity=sparsity))
    assert zeros(model).float().mean().item() == pytest.approx(sparsity, abs=1e-3)
    assert svd.summary(model).sparsity == pytest.approx(sparsity, abs=1e-3)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_the_pattern_keeps_two_of_each_four_inputs(order, device):
    model = network(device).to(memory_format=order)
    train(model, *start(model, pattern="2:4"))
    plain = svd.to_plain(model)
    for index, inputs in [(0, 1), (2, 0), (4, 1), (6, 1)]:
        groups = plain[index].weight.movedim(inputs, -1).reshape(-1, 4)
        assert (groups.count_nonzero(1) == 2).all()


def test_a_layer_that_starts_from_zeros_learns_and_then_gets_its_mask():
    model = network()
    nn.init.zeros_(model[6].weight)
    model[6].log_sigma2.data.fill_(-10)
    train(model.train(), *start(model, sparsity=0.5))
    assert model[6].mask_in_training and 10 < model[6].kept() < 90
    assert abs(model[6].log_sigma2.median() - model[4].log_sigma2.median()) < 3


def test_the_zeros_outlast_the_run():
    model = network()
    train(model, *start(model, sparsity=0.9))
    x, pruned = torch.randn(3, 4, 5, 5), zeros(model)
    assert torch.equal(torch.cat([own.theta.flatten() == 0 for own in svd.weights(model)]), pruned)
    train(model, *start(model, sparsity=0.95), range(6))
    assert zeros(model)[pruned].all()
    before = model.eval()(x)
    close(svd.convert(model, moped=0.1)(x), before)


def test_a_moving_average_of_the_state_follows_the_threshold():
    model = network()
    adam, schedule = start(model, sparsity=0.9)
    average = copy.deepcopy(model)
    train(model, adam, schedule, range(30))
    for own, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        own.copy_(new)
    assert svd.compression(average) == svd.compression(model) > 2


def test_a_checkpoint_continues_the_run_and_the_model_alone_keeps_its_mask():
    model = network()
    parts = (model, *start(model, sparsity=0.9))
    train(*parts, range(31))
    states = copy.deepcopy([part.state_dict() for part in parts])
    train(*parts, range(31, STEPS))

    resumed = network()
    resumed_parts = (resumed, *start(resumed, sparsity=0.9))
    for part, state in zip(resumed_parts, states, strict=True):
        part.load_state_dict(state)
    train(*resumed_parts, range(31, STEPS))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    alone = network()
    alone.load_state_dict(model.state_dict())
    assert torch.equal(zeros(alone), zeros(model))
    with pytest.raises(ValueError, match="that run had `sparsity=0.9`"):
        start(alone, sparsity=0.95)[1].load_state_dict(states[2])


def test_groups_with_the_fused_kl_follow_the_penalty(device):
    model = network(device)
    fused = copy.deepcopy(model)
    adam = torch.optim.Adam(svd.parameter_groups(model, lr=1e-2))
    train(model, adam, svd.Schedule(model, STEPS, 100, sparsity=0.5), range(2))
    adam = svd.Adam(svd.parameter_groups(fused, lr=1e-2))
    train(fused, adam, svd.Schedule(fused, STEPS, 100, sparsity=0.5, optimizer=adam), range(2))
    assert adam.param_groups[1]["kl_weight"] > 0
    for got, want in zip(fused.parameters(), model.parameters(), strict=True):
        close(got, want, 1e-4)


def test_a_compiled_model_follows_the_threshold_without_compiling_again():
    model = network()
    adam, schedule = start(model, sparsity=0.9)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    train(model, adam, schedule, range(3), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, adam, schedule, range(3, 30), compiled)
    svd.set_noise(model, 1)
    x = torch.randn(16, 4, 5, 5)
    assert schedule.threshold < 0 and torch.equal(compiled(x), model(x))


def test_with_no_goal_it_is_the_trainers_warm_up():
    model = network()
    schedule = svd.Schedule(model, steps=10_000, examples=50)
    for _ in range(250 + 1000):
        schedule.step()
    assert schedule.beta == pytest.approx(0.25) and model[0].threshold == 3
    close(schedule.penalty(), 0.25 * svd.kl(model) / 50)


@pytest.mark.parametrize(
    ("goal", "cause"),
    [
        ({"sparsity": 1}, "from 0 to below 1"),
        ({"sparsity": 90}, "such as 0.9"),
        ({"sparsity": float("nan")}, "not NaN"),
        ({"sparsity": 0.9999}, "leaves none of the 28"),
        ({"sparsity": 0.2}, "zero already"),
        ({"pattern": "2:4"}, "`1.weight` has 3; leave it out"),
        ({"pattern": "1:4"}, "only pattern"),
        ({"pattern": "2:4", "sparsity": 0.5}, "not both"),
    ],
)
def test_a_request_that_cannot_be_met_changes_nothing(goal, cause):
    model = svd.convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(3, 4)))
    model[0].weight.data[:3] = 0
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause):
        svd.Schedule(model, STEPS, 100, **goal)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
