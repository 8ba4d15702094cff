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
from ._convert import convert
from ._files import RawData, load, save
from ._laplace import Laplace, laplace
from ._layer import Layer
from ._layers import Conv1d, Conv2d, Linear, TransposedLinear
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
from ._models import Weight, compression, kl, parameter_groups, set_noise, weights
from ._network import Network
from ._noisy_weight import NoisyWeight
from ._plain import to_plain
from ._predict import predict
from ._prediction import Prediction
from ._prune import prune
from ._pruned import Pruned
from ._pruned_layers import PrunedConv1d, PrunedConv2d, PrunedLayer, PrunedLinear
from ._sampling import sampling
from ._schedule import Schedule
from ._state import load_state, save_state
from ._summary import Summary, summary

__all__ = [
    "Adam",
    "BinaryDropout",
    "Conv1d",
    "Conv2d",
    "Dense",
    "GaussianDropout",
    "GaussianLikelihood",
    "Laplace",
    "Layer",
    "Linear",
    "MeanField",
    "Method",
    "Network",
    "NoisyWeight",
    "Prediction",
    "Pruned",
    "PrunedConv1d",
    "PrunedConv2d",
    "PrunedLayer",
    "PrunedLinear",
    "RawData",
    "Schedule",
    "SparseVD",
    "Summary",
    "TransposedLinear",
    "VariationalDropout",
    "Weight",
    "compression",
    "convert",
    "kl",
    "laplace",
    "load",
    "load_state",
    "parameter_groups",
    "predict",
    "prune",
    "sampling",
    "save",
    "save_state",
    "set_noise",
    "summary",
    "to_plain",
    "weights",
]
