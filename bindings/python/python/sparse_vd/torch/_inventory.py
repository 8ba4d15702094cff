"""Which of a model's parameters are weights, and which of those can have noise."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ._layer import Layer
from ._noisy_weight import SUFFIX, NoisyWeight

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_KNOWN = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *_EMBEDDINGS,
    Layer,
)
_NORMS = (nn.LayerNorm, nn.RMSNorm)

EMBEDDING = "an embedding; see `embeddings`"
UNKNOWN = "not of a known layer; see `include`"


def is_hugging_face_conv1d(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


class Holder(NamedTuple):
    """One place where a model holds a weight."""

    path: str
    """As in `state_dict`."""
    module: nn.Module
    name: str

    @property
    def parameter(self) -> Tensor:
        return self.module._parameters[self.name]

    def layer(self) -> Layer | None:
        """What gives it noise, if it is converted."""
        if isinstance(self.module, Layer) and self.name == "weight":
            return self.module
        child = self.module._modules.get(self.name + SUFFIX)
        return child if isinstance(child, NoisyWeight) else None

    def is_of_a_known_layer(self) -> bool:
        is_known = isinstance(self.module, _KNOWN) or is_hugging_face_conv1d(type(self.module))
        is_named_so = self.name.endswith("weight") or self.name.startswith(("weight_i", "weight_h"))
        return is_known and is_named_so

    def obstacle(self) -> str | None:
        """Why `convert` leaves it out by default."""
        parameter = self.parameter
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            return "not a plain floating-point parameter"
        if not parameter.numel():
            return "empty"
        is_parametrisation = isinstance(self.module, nn.utils.parametrize.ParametrizationList)
        if is_parametrisation or self.name.endswith(("_v", "_orig")):
            return "a weight is computed from it"
        if "forward" in vars(self.module):
            return "its module's `forward` is patched"
        if isinstance(self.module, _EMBEDDINGS):
            is_special = self.module.sparse or self.module.max_norm is not None
            return "an embedding with `sparse` or `max_norm`" if is_special else EMBEDDING
        return None if self.is_of_a_known_layer() else UNKNOWN


def _holders(model: nn.Module) -> Iterator[Holder]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        spreads = module._spreads if isinstance(module, Layer) else ()
        for name, parameter in module._parameters.items():
            if parameter is None or name in spreads or isinstance(module, _NORMS):
                continue
            holder = Holder(f"{prefix}.{name}" if prefix else name, module, name)
            if nn.parameter.is_lazy(parameter):
                is_weight = holder.is_of_a_known_layer()
            else:
                is_matrix = sum(side > 1 for side in parameter.shape) > 1
                is_weight = is_matrix or (parameter.dim() > 1 and holder.is_of_a_known_layer())
            if is_weight:
                yield holder


def holders_of_weights(model: nn.Module) -> list[list[Holder]]:
    """For each weight, in the model's order, every place that holds it."""
    places: dict[int, list[Holder]] = defaultdict(list)
    for holder in _holders(model):
        places[id(holder.parameter)].append(holder)
    return list(places.values())
