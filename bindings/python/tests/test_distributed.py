"""Two gloo processes on loopback."""

import os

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


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    model, x = problem()
    parallel = DistributedDataParallel(model)
    with torch.no_grad():
        sample = parallel(x)
    torch.save([sample, gradients(parallel, x[4 * rank :][:4], 4 * rank)], folder / str(rank))
    distributed.destroy_process_group()


def test_ranks_draw_their_own_noise_or_their_part_of_one_batchs(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    (first, reduced), (second, _) = (torch.load(tmp_path / rank) for rank in "01")
    assert (first != second).all()
    for got, want in zip(reduced, gradients(*problem(), 0), strict=True):
        close(got, want)
