"""Variational layers for PyTorch.

>>> import torch
>>> import sparse_vd.torch as svd
>>> model = svd.convert(torch.nn.Sequential(torch.nn.Linear(784, 10)))
>>> x, y = torch.randn(100, 784), torch.randint(10, (100,))
>>> loss = torch.nn.functional.cross_entropy(model(x), y) + svd.kl(model) / 60_000
>>> loss.backward()
>>> svd.prune(model)(x).shape
torch.Size([100, 10])
"""

from ._adam import Adam
from ._files import RawData, load, save
from ._layers import Conv2d, Layer, Linear
from ._likelihood import GaussianLikelihood
from ._methods import (
    BinaryDropout,
    Dense,
    GaussianDropout,
    MeanField,
    Method,
    SparseVD,
    VariationalDropout,
)
from ._models import compression, convert, kl, set_noise
from ._network import Network
from ._pruned import Pruned, prune
from ._pruned_layers import PrunedConv2d, PrunedLayer, PrunedLinear

__all__ = [
    "Adam",
    "BinaryDropout",
    "Conv2d",
    "Dense",
    "GaussianDropout",
    "GaussianLikelihood",
    "Layer",
    "Linear",
    "MeanField",
    "Method",
    "Network",
    "Pruned",
    "PrunedConv2d",
    "PrunedLayer",
    "PrunedLinear",
    "RawData",
    "SparseVD",
    "VariationalDropout",
    "compression",
    "convert",
    "kl",
    "load",
    "prune",
    "save",
    "set_noise",
]
