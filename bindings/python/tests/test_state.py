"""State files."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import sparse_vd.torch as svd

FIXTURE = Path(__file__).parent / "fixtures/state-1.safetensors"


def mixed():
    """Ties, several types, a scalar, an empty tensor, and sizes that are no multiple of 8."""
    model = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Linear(7, 5), nn.Linear(5, 3))
    model[2].weight = model[0].weight
    model[3].bfloat16()
    model.register_buffer("flags", torch.zeros(3, 3, dtype=torch.bool))
    model.register_buffer("nothing", torch.zeros(0, 2))
    return model


def counted():
    model = mixed()
    for tensor in model.state_dict().values():
        numbers = torch.arange(1, tensor.numel() + 1).view(tensor.shape)
        tensor.copy_(numbers * (numbers % 3 == 1))
    return model


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_every_tensor_comes_back_exactly(tmp_path):
    svd.save_state(counted(), tmp_path / "state")
    assert_same(svd.load_state(mixed(), tmp_path / "state"), counted())


def test_a_stored_file_of_version_1_opens():
    assert_same(svd.load_state(mixed(), FIXTURE), counted())


@pytest.mark.parametrize(("sparsity", "ratio"), [(0.0, 0.99), (0.8, 4.0), (0.95, 15), (0.995, 100)])
def test_the_size_follows_the_kept_weights(sparsity, ratio, tmp_path):
    layer = svd.convert(nn.Conv2d(256, 256, 3))
    layer.log_sigma2.data[torch.rand(layer.weight.shape) < sparsity] = 20
    svd.save_state(layer, tmp_path / "state")
    size, summary = (tmp_path / "state").stat().st_size, svd.summary(layer)
    assert summary.dense_bytes / size > ratio
    assert summary.stored_bytes == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.append(nn.Linear(3, 3)), "it lacks `4.weight`"),
        (lambda model: model.pop(3), "the model has no `3.bias`"),
        (lambda model: model.__setitem__(3, nn.Linear(5, 2)), r"is \[3, 5\], but \[2, 5\]"),
        (lambda model: setattr(model[2], "bias", model[0].bias), "only the model ties `2.bias`"),
        (svd.convert, "into an unconverted model"),
    ],
)
def test_another_architecture_is_refused_and_stays_as_it_was(change, cause):
    model = mixed()
    change(model)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=cause):
        svd.load_state(model, FIXTURE)
    assert_same(model, before)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "cut short"),
        (lambda content: content[:-1] + b"!", "checksum"),
        (lambda content: content.replace(b'version\\":1', b'version\\":7'), "version 7"),
        (lambda content: content.replace(b"_state", b"_other"), "not a sparse-vd state"),
    ],
)
def test_a_damaged_file_is_refused(damage, cause, tmp_path):
    (tmp_path / "state").write_bytes(damage(FIXTURE.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        svd.load_state(mixed(), tmp_path / "state")


def test_a_save_that_fails_keeps_the_old_file(tmp_path):
    (tmp_path / "state").write_text("old")
    with pytest.raises(TypeError, match="`weight` is not one"):
        svd.save_state(nn.Linear(2, 2, device="meta"), tmp_path / "state")
    with pytest.raises(ValueError, match="been through `prune`"):
        svd.save_state(svd.prune(svd.Linear(2, 2)), tmp_path / "state")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
