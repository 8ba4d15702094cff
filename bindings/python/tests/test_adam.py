"""`svd.Adam`'s state, and whole steps in CUDA graphs."""

import copy

import pytest
import torch
from plain import METHODS, close, scrambled
from torch import nn

import sparse_vd.torch as svd


def on_a_gpu(test):
    needed = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    return pytest.mark.cuda(needed(test))


def network(**options):
    layers = nn.Sequential(nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 3))
    return scrambled(svd.convert(layers, **options)).cuda()


def stepper(model, adam, x):
    def step():
        adam.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        adam.step()
        return loss.detach()

    return step


def after_one_step_in_a_graph(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        loss = step()
    return graph, loss


def values(model):
    return nn.utils.parameters_to_vector(model.parameters())


def test_a_thawed_tensor_takes_a_first_step(device):
    layer = svd.Linear(2, 1, bias=False).to(device)
    layer.log_sigma2.requires_grad_(False)
    adam = svd.Adam(layer, lr=0.01, kl_weight=1.0)
    layer.weight.grad = torch.ones_like(layer.weight)
    for _ in range(200):
        adam.step()
    before = layer.log_sigma2.clone()
    layer.log_sigma2.requires_grad_().grad = torch.ones_like(before)
    adam.step()
    close((before - layer.log_sigma2).abs(), torch.full_like(before, 0.01), 1e-3)


def test_loading_torchs_state_keeps_the_kl_weight(device):
    layer = svd.Linear(2, 1).to(device)
    theirs, ours = torch.optim.Adam(layer.parameters(), 0.02), svd.Adam(layer, kl_weight=0.5)
    layer(torch.ones(1, 2, device=device)).sum().backward()
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert (ours.param_groups[0]["kl_weight"], ours.param_groups[0]["lr"]) == (0.5, 0.02)
    assert ours.state[layer.weight]["step"] == 2


@pytest.mark.parametrize("kl_weight", [0.0, 1e-20])
def test_decay_spares_what_has_a_prior(kl_weight, device):
    layer = svd.Linear(2, 1, bias=False).to(device)
    before = values(layer)
    adam = svd.Adam(layer, weight_decay=1e-4, kl_weight=kl_weight)
    for own in layer.parameters():
        own.grad = torch.zeros_like(own)
    for _ in range(20):
        adam.step()
    close(values(layer), before, 1e-6)


@on_a_gpu
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_each_replay_takes_the_current_step_rate_and_kl_weight(method):
    start, x = network(method=method), torch.randn(8, 24, device="cuda")
    has_kl = bool(start[0]._spreads)

    def train(in_graph):
        model = copy.deepcopy(start)
        svd.set_noise(model, 0)
        adam = svd.Adam(model, 0.01)
        step = stepper(model, adam, x)
        if in_graph:
            graph, _ = after_one_step_in_a_graph(step)
            step = graph.replay
        else:
            step()
        for index in range(1, 6):
            svd.set_noise(model, index)
            adam.param_groups[0].update(lr=0.01 / index, kl_weight=0.01 * index * has_kl)
            step()
        assert adam.state[model[0].weight]["step"] == 6
        return values(model)

    assert torch.equal(train(in_graph=True), train(in_graph=False))


@on_a_gpu
def test_a_replayed_step_draws_fresh_noise_and_follows_a_scheduler():
    model, x = network(), torch.randn(8, 24, device="cuda")
    adam = svd.Adam(model, 0.01, kl_weight=0.1)
    graph, loss = after_one_step_in_a_graph(stepper(model, adam, x))
    torch.optim.lr_scheduler.LambdaLR(adam, lambda _: 0.0)
    before = values(model)
    losses = {graph.replay() or loss.item() for _ in range(4)}
    assert len(losses) == 4 and torch.equal(values(model), before)


@on_a_gpu
def test_capturing_the_first_step_is_refused():
    layer = svd.Linear(2, 1).cuda()
    layer(torch.ones(1, 2, device="cuda")).sum().backward()
    adam = svd.Adam(layer)
    refusal = pytest.raises(RuntimeError, match="one step before the capture")
    with refusal, torch.cuda.graph(torch.cuda.CUDAGraph()):
        adam.step()
