"""Two gloo processes on loopback."""

import os

import pytest
import torch
from plain import close, scrambled
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import sparse_vd.torch as svd


def problem():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)]
    return scrambled(svd.convert(nn.Sequential(*layers))), torch.randn(8, 1, 3, 3)


def gradients(model, x, row_offset):
    svd.set_noise(model, 11, row_offset)
    (model(x).square().mean() + svd.kl(model) / 50).backward()
    return [own.grad for own in model.parameters()]


def scheduled(rank):
    """Each rank has data of its own."""
    torch.manual_seed(rank)
    model = svd.convert(nn.TransformerEncoderLayer(8, 2, 16))
    parallel = DistributedDataParallel(model)
    schedule = svd.Schedule(model, steps=10, examples=100, sparsity=0.75)
    adam = torch.optim.AdamW(svd.parameter_groups(model, lr=1e-2))
    for _ in range(10):
        adam.zero_grad()
        (parallel(torch.randn(3, 2, 8))[..., 0].mean() + schedule.penalty()).backward()
        adam.step()
        schedule.step()
    return svd.to_plain(model).state_dict(), schedule.threshold, svd.summary(model).sparsity


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    model, x = problem()
    parallel = DistributedDataParallel(model)
    with torch.no_grad():
        sample = parallel(x)
    torch.save([sample, gradients(parallel, x[4 * rank :][:4], 4 * rank)], folder / str(rank))
    torch.save(scheduled(rank), folder / f"scheduled {rank}")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
    return folder


def test_ranks_agree_on_the_threshold_and_the_mask(results):
    first, second = (torch.load(results / f"scheduled {rank}") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[2] == 0.75


def test_ranks_draw_their_own_noise_or_their_part_of_one_batchs(results):
    (first, reduced), (second, _) = (torch.load(results / rank) for rank in "01")
    assert (first != second).all()
    for got, want in zip(reduced, gradients(*problem(), 0), strict=True):
        close(got, want)
