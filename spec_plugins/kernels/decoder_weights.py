"""Read a model's tensors as its family's description says, or find why the native runner cannot take it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn

from spec_plugins.hf import code, compat
from spec_plugins.hf.families import ACTIVATIONS, FAMILIES, Family
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.products import Weight
from spec_plugins.kernels.quantized import IntegerLinear, NativeLinear

_STANDARD = nn.Linear, NativeLinear, IntegerLinear, nn.Embedding, nn.ModuleList, nn.Dropout
_AUTOCAST = "autocast is on"
_REPLACED = "its forward is wrapped, as for mixed precision, or other code of it has been replaced"
_DROPOUT = "dropout is on"
AVOIDABLE = _AUTOCAST, _REPLACED, _DROPOUT  # what a trainer leaves behind, and its user can undo


class Linear(NamedTuple):
    weight: Weight
    bias: Operand | None


class Norm(NamedTuple):
    weight: Operand
    epsilon: float


@dataclass(frozen=True)
class Layer:
    attention_norms: Sequence[Norm]
    qkv: Sequence[Linear]
    head_norms: Sequence[Norm]
    out: Linear
    mlp_norms: Sequence[Norm]
    gate_up: Sequence[Linear]
    down: Linear
    head_size: int
    scales: tuple[float, float]  # the scores' factor, and their soft cap or 0
    window: int | None
    rope: tuple[str, ...] | None  # what the model's rotary embedding takes besides the positions; None for no rotation


def unsupported_reason(traits: ModelTraits) -> str | None:
    """Return what would make the model's own forward differ from its description. Tensors are checked when read."""
    kind, modules = type(traits.model), traits.modules
    if not traits.is_whole_on_cpu:
        return "the model does not lie whole in this CPU's memory"
    if native.cpu() is None:
        return "the kernels do not run on this CPU"
    if (family := FAMILIES.get(kind.__name__)) is None or not kind.__module__.startswith("transformers."):
        return f"{kind.__name__} is not one of the families that it describes"
    if compat.is_autocast(traits.input_device):
        return _AUTOCAST
    if compat.has_dispatch_mode():
        return "a dispatch mode is watching PyTorch's operators"
    if compat.has_global_hooks() or any(map(compat.forward_hooks, modules)):
        return "the model has forward hooks"
    if (activation := getattr(traits.config, family.activation_key)) not in ACTIVATIONS:
        return f"it has no operator for the activation {activation}"
    for each in dict.fromkeys(map(type, modules)):
        if each not in _STANDARD and each.__module__ != kind.__module__ and each.__name__ != ACTIVATIONS[activation][0]:
            return f"the model has a layer of type {each.__name__} from {each.__module__.partition('.')[0]}"
    if code.is_custom(modules, traits.model) or code.is_patched(modules):
        return _REPLACED
    if any(vars(module).get("config", traits.model.config) is not traits.model.config for module in modules):
        return "a part of the model has a config of its own"
    if any(each.training and (vars(each).get("p") or vars(each).get("attention_dropout")) for each in modules):
        return _DROPOUT
    return None


class DecoderWeights:
    """Raises `LayoutError` if a tensor does not suit the kernels. Sizes come from the tensors, not the config."""

    def __init__(self, traits: ModelTraits) -> None:
        model, config, windows = traits.model, traits.config, traits.mask_windows
        self._family: Family = FAMILIES[type(model).__name__]
        self._caps_scores = self._family.caps_scores and compat.attention_backend(model) == "eager"
        layers = list(model.model.layers)[: config.num_hidden_layers]
        require(layers and model.dtype in FLOAT_FORMATS, "layers, in float32 or 16 bits")
        require([each.self_attn.layer_idx for each in layers] == list(range(len(layers))), "layers numbered in order")
        kinds = getattr(config, "layer_types", None) or list(windows) * len(layers)
        self.layers = [self._layer(layer, kind, windows[kind]) for layer, kind in zip(layers, kinds, strict=False)]
        self.norm, (self.head,) = self._norm(model.model.norm), linears(model.lm_head)
        self.activation = ACTIVATIONS[getattr(config, self._family.activation_key)][1]
        self.logit_cap = config.final_logit_softcapping if self._family.caps_logits else None

    def _layer(self, layer: Any, kind: str, window: int | None) -> Layer:
        family, attention, mlp = self._family, layer.self_attn, layer.mlp
        (out,), (down,) = linears(attention.o_proj), linears(mlp.down_proj)
        cap = attention.attn_logit_softcapping if self._caps_scores else None
        has_rope = family.rope_flag is None or getattr(attention, family.rope_flag)
        return Layer(
            attention_norms=[self._norm(getattr(layer, name)) for name in family.attention_norms],
            qkv=_projections(attention, family.qkv, out.weight.K, 3),
            head_norms=[self._norm(getattr(attention, name)) for name in family.head_norms],
            out=out,
            mlp_norms=[self._norm(getattr(layer, name)) for name in family.mlp_norms],
            gate_up=_projections(mlp, family.gate_up, down.weight.K, 2),
            down=down,
            head_size=attention.head_dim,
            scales=(attention.scaling, cap or 0.0),
            window=window,
            rope=None if not has_rope else (kind,) if family.rope_by_layer_type else (),
        )

    def _norm(self, norm: Any) -> Norm:
        epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
        return Norm(Operand(norm.weight.detach().float() + self._family.norm_offset), epsilon)


def _projections(parent: Any, names: Sequence[str], first_width: int, count: int) -> list[Linear]:
    """Return `count` layers. One that holds them all is split: the others share equally what the first leaves."""
    if len(names) == count:
        return [each for name in names for each in linears(getattr(parent, name))]
    layer = getattr(parent, names[0])
    rest, odd = divmod(linears(layer)[0].weight.N - first_width, count - 1)
    require(not odd, "a fused layer that can be split")
    return linears(layer, [first_width, *[rest] * (count - 1)])


def linears(layer: Any, heights: Sequence[int] = ()) -> list[Linear]:
    """Return a linear layer, whole or as parts with these `heights`."""
    if isinstance(layer, NativeLinear):
        whole = layer.native_weight()
    else:
        require(type(layer) is nn.Linear and layer.weight.dtype in FLOAT_FORMATS, "plain linear layers")
        whole = Weight(FLOAT_FORMATS[layer.weight.dtype], Operand(layer.weight))
    bias = None if layer.bias is None else Operand(layer.bias.detach().float())
    if not heights:
        return [Linear(whole, bias)]
    parts = zip(accumulate(heights, initial=0), heights, strict=False)
    return [Linear(whole.rows(start, count), bias and bias.view(count, start=start)) for start, count in parts]
