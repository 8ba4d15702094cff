"""Convolutions on PyTorch's `channels_last` tensors."""

import copy

import pytest
import torch
from plain import METHODS, close, scrambled

import sparse_vd.torch as svd


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def step(layer, x):
    """The output, the input's gradient and the parameters after a step, and the mean."""
    x = x.clone().requires_grad_()
    adam = svd.Adam(layer, eps=1.0, lr=0.1, kl_weight=0.1 * bool(layer._spreads))
    svd.set_noise(layer, 3)
    y = layer.train()(x)
    (y.square().sum() + layer.kl()).backward()
    adam.step()
    return y, x.grad, *layer.parameters(), layer.eval()(x)


@pytest.mark.parametrize(
    "options",
    [{"method": method} for method in METHODS] + [{"estimator": "flipout"}],
    ids=str,
)
def test_the_order_in_memory_is_kept_and_changes_no_result(options, device):
    layer = scrambled(svd.Conv2d(6, 10, (3, 2), padding=1, **options)).to(device)
    x = torch.randn(3, 6, 5, 4, device=device)
    turned = copy.deepcopy(layer).to(memory_format=torch.channels_last)
    runs = [
        step(copy.deepcopy(layer), last(x)),
        step(copy.deepcopy(turned), x),
        step(turned, last(x)),
    ]
    expected = step(layer, x)
    assert expected[0].is_contiguous()
    for results in runs:
        assert results[0].is_contiguous(memory_format=torch.channels_last)
        for got, want in zip(results, expected, strict=True):
            close(got, want, 1e-4)


def test_nothing_is_copied():
    layer = svd.Conv2d(6, 10, 3).to(memory_format=torch.channels_last)
    x, g = last(torch.randn(3, 6, 5, 5)).requires_grad_(), last(torch.randn(3, 10, 3, 3))
    adam = svd.Adam(layer, kl_weight=0.1)
    layer(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        layer(x).backward(g)
        adam.step()
    copies = [event.input_shapes for event in profile.events() if event.name == "aten::copy_"]
    assert [shapes for shapes in copies if len(shapes[0]) == 4] == []


def test_the_compiler_is_told_the_order():
    layer, x = svd.Conv2d(3, 4, 3), last(torch.randn(2, 3, 5, 5)).requires_grad_()
    config = layer._configs.channels_last_sample
    arguments = (x, *layer.slots(), torch.tensor(1), None, config, -1)
    torch.library.opcheck(torch.ops.sparse_vd.layer, arguments, test_utils="test_faketensor")
    compiled = torch.compile(layer.eval(), fullgraph=True, backend="aot_eager")
    close(compiled(x), layer(x))
