"""What the examples on Fashion-MNIST share: the data, two small networks, and scoring.

The images are by Zalando Research, under the MIT licence, from Debian's `dataset-fashion-mnist`.
"""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")
VALIDATION_ROWS = 5000
BATCH = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Examples(NamedTuple):
    images: Tensor
    labels: Tensor

    def rows(self, chosen: slice | Tensor) -> "Examples":
        return Examples(self.images[chosen], self.labels[chosen])

    def in_order(self, size: int = 250) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.images.split(size), self.labels.split(size), strict=True))

    def at_random(self, steps: int, seed: int) -> Iterator["Examples"]:
        generator = torch.Generator().manual_seed(seed)
        epochs = steps * BATCH // len(self.labels) + 1
        order = [torch.randperm(len(self.labels), generator=generator) for _ in range(epochs)]
        return map(self.rows, torch.cat(order).split(BATCH)[:steps])


def read(folder: Path, split: str) -> Examples:
    """`split` is "train" or "t10k". The pixels run from 0 to 1."""

    def values(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8).to(DEVICE)

    images = values("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return Examples(images, values("labels-idx1", 8).long())


def training_and_validation(folder: Path) -> tuple[Examples, Examples]:
    whole = read(folder, "train")
    return whole.rows(slice(-VALIDATION_ROWS)), whole.rows(slice(-VALIDATION_ROWS, None))


@torch.no_grad()
def error(model: nn.Module, examples: Examples) -> float:
    """In percent."""
    model.eval()
    wrong = sum(int((model(x).argmax(1) != y).sum()) for x, y in examples.in_order())
    return 100 * wrong / len(examples.labels)


def _convolution(inputs: int, outputs: int, side: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.dropout = nn.Dropout(dropout)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.dropout(self.first(x).relu())) + self.shortcut(x)).relu()


def small_resnet(dropout: float = 0.0) -> nn.Sequential:
    """Three blocks of 16, 32 and 64 channels, with 77,000 weights."""
    model = nn.Sequential(
        _convolution(1, 16, 3, stride=2),
        nn.ReLU(),
        Block(16, 16, 1, dropout),
        Block(16, 32, 2, dropout),
        Block(32, 64, 2, dropout),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(64, 10),
    )
    return model.to(DEVICE, memory_format=torch.channels_last)


class SmallTransformer(nn.Module):
    """Two layers of width 64 on 16 patches, with 69,000 weights."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 64, kernel_size=7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, 64))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True)
                for _ in range(2)
            )
        )
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.layers(tokens)).mean(1))
