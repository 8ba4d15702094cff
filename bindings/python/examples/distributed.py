"""Trains on several processes, with one GPU each if there are enough.

    torchrun --standalone --nproc-per-node 2 distributed.py

Ranks share a seed, and still draw different noise. Each adds the whole KL to its mean loss, and
DistributedDataParallel averages the gradients, so the KL counts once.
"""

import os

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import sparse_vd.torch as svd

EXAMPLES, BATCH, STEPS = 8000, 100, 1500


def main() -> None:
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    distributed.init_process_group("nccl" if gpus else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    # Only the first three of the 50 features matter.
    torch.manual_seed(0)
    x = torch.randn(EXAMPLES, 50).to(device)
    labels = (x[:, 0] * x[:, 1] > x[:, 2]).long()
    model = nn.Sequential(svd.Linear(50, 64), nn.ReLU(), svd.Linear(64, 2)).to(device)
    parallel, adam = DistributedDataParallel(model), svd.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, STEPS)

    for step in range(STEPS):
        rows = torch.randint(EXAMPLES, (ranks, BATCH))[rank]
        beta = min(1.0, 2 * step / STEPS)
        nll = nn.functional.cross_entropy(parallel(x[rows]), labels[rows])
        adam.zero_grad()
        (nll + beta * svd.kl(model) / EXAMPLES).backward()
        adam.step()
        schedule.step()

    if rank == 0:
        error = (model.eval()(x).argmax(1) != labels).float().mean()
        print(f"{error:.1%} training error at {svd.compression(model):.0f}x compression")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
