from collections.abc import Sequence
from os import PathLike
from typing import ClassVar, TypeAlias

_Path: TypeAlias = str | PathLike[str]

def defaults() -> str: ...
def workspace_bytes(ordinal: int) -> int: ...
def save(path: _Path, metadata: str, tensors: dict[str, HostTensor]) -> None: ...
def load(path: _Path) -> Loaded: ...

class Place:
    @staticmethod
    def Cpu(threads: int) -> Place: ...
    @staticmethod
    def Gpu(ordinal: int, stream: int, workspace: int) -> Place: ...

class Precision:
    F32: ClassVar[Precision]
    Tf32: ClassVar[Precision]
    Bf16: ClassVar[Precision]
    F16: ClassVar[Precision]

class Matrix:
    def __init__(self, address: int, rows: int, cols: int, pitch: int) -> None: ...

class Flat:
    def __init__(self, address: int, len: int) -> None: ...

class HostTensor:
    def __init__(self, dimensions: Sequence[int], values: Flat) -> None: ...

class Loaded:
    metadata: str
    tensors: dict[str, bytearray]

class Noise:
    def __init__(self, key_address: int, draw: int, row_offset: int) -> None: ...

class Call:
    def __init__(
        self, place: Place, precision: Precision, parameters: Sequence[Flat], x: Matrix, noise: Noise | None
    ) -> None: ...

class BackwardMemory:
    def __init__(
        self, saved: Flat, scratch: Flat, g: Matrix, dx: Matrix | None, gradients: Sequence[Flat] | None
    ) -> None: ...

class ParameterFacts:
    name: str
    dimensions: list[int]
    is_spread: bool
    is_in_kl: bool

class WorkspaceBytes:
    fixed: int
    per_example: int

class Workspaces:
    saved: WorkspaceBytes
    scratch: WorkspaceBytes

class Layer:
    parameters: list[ParameterFacts]
    initial_spread: float
    is_noisy: bool
    prunes: bool
    output: list[int]
    kl_totals: list[int]
    kl_workspace: list[int]
    def __init__(self, entry: str, image: Sequence[int] | None) -> None: ...
    def workspaces(self, precision: Precision, is_sampled: bool) -> Workspaces: ...
    def forward(self, call: Call, saved: Flat, y: Matrix) -> None: ...
    def backward(self, call: Call, memory: BackwardMemory) -> None: ...
    def kl(self, place: Place, parameters: Sequence[Flat], workspace: Flat, totals: Flat) -> None: ...
    def kl_backward(
        self, place: Place, parameters: Sequence[Flat], factor: float, gradients: Sequence[Flat]
    ) -> None: ...

class AdamTensor:
    def __init__(self, value: Flat, gradient: Flat, first_moment: Flat, second_moment: Flat) -> None: ...

class AdamStep:
    def __init__(
        self, betas: tuple[float, float], epsilon: float, weight_decay: float, index: int, learning_rate: float, kl_weight: float
    ) -> None: ...
    @staticmethod
    def live(
        betas: tuple[float, float], epsilon: float, weight_decay: float, index: int, learning_rate: int, kl_weight: int
    ) -> AdamStep: ...
    def on_tensor(self, place: Place, tensor: AdamTensor) -> None: ...
    def on_layer(self, place: Place, layer: Layer, tensors: Sequence[AdamTensor]) -> None: ...

class Architecture:
    json: str
    inputs: int
    outputs: int

class Outline:
    takes_images: bool
    gives_images: bool
    flattens_its_input: bool
    def __init__(self, entries: str) -> None: ...
    def fit(self, image: Sequence[int] | None) -> Architecture: ...

class Pruned:
    inputs: int
    outputs: int
    output_image: list[int]
    def __init__(self, bytes: bytes, name: _Path) -> None: ...
    @staticmethod
    def of(metadata: str, tensors: dict[str, HostTensor]) -> Pruned: ...
    def to_bytes(self) -> bytes: ...
    def save(self, path: _Path, metadata: str) -> None: ...
    def export_onnx(self, path: _Path) -> None: ...
    def ends(self) -> str: ...
    def packed(self) -> bytearray: ...
    def compression(self) -> float: ...
    def scratch_bytes(self, on_gpu: bool) -> int: ...
    def run(self, place: Place, packed: Flat, scratch: Flat | None, x: Matrix, y_address: int) -> None: ...
