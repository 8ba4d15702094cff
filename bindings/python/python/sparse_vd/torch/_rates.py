"""A parameter group whose rate and KL weight have copies on the GPU, for graphs to read."""

import warnings
from typing import Any

import torch
from torch import Tensor

LIVE = ("lr", "kl_weight")
# A captured graph holds these as they were.
CAPTURED = ("betas", "eps", "weight_decay")


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


class Group(dict[str, Any]):
    """Assigning `lr` or `kl_weight`, as a scheduler does, also reaches the graphs that read it."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self._copies: dict[torch.device, dict[str, Tensor]] = {}
        self.is_captured = False

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def __setitem__(self, name: str, value: Any) -> None:
        if self.is_captured and name in CAPTURED and value != self[name]:
            warnings.warn(f"a CUDA graph replays with the `{name}` of its capture", stacklevel=2)
        for device, copies in self._copies.items() if name in LIVE else ():
            if is_capturing(device) and not isinstance(value, Tensor):
                raise RuntimeError(f"every replay would set this `{name}`; set it between replays")
            copies[name].fill_(value)
        super().__setitem__(name, value)

    def update(self, *others: Any, **entries: Any) -> None:
        for name, value in dict(*others, **entries).items():
            self[name] = value

    def on(self, device: torch.device) -> dict[str, Tensor]:
        """The copies on a device, brought up to date."""
        capturing = is_capturing(device)
        self.is_captured |= capturing
        if device not in self._copies:
            self._copies[device] = {
                name: torch.full((), float(self[name]), dtype=torch.float32, device=device)
                for name in LIVE
            }
        # A tensor can change in place, so each step, and each replay, copies it anew.
        for name in LIVE:
            if isinstance(value := self[name], Tensor):
                if capturing and value.device != device:
                    raise RuntimeError(f"a captured `{name}` is a number, or a tensor on {device}")
                self._copies[device][name].copy_(value.reshape(()))
        return self._copies[device]
