"""The architectures that the native runner takes. The probe holds each builder to the model's own code."""

from torch import nn

from spec_plugins.hf import code, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.quantized import IntegerLinear, NativeLinear
from spec_plugins.models.gemma import Gemma2, Gemma3
from spec_plugins.models.llama import ACTIVATIONS, Llama
from spec_plugins.models.phi3 import Phi3
from spec_plugins.models.qwen3 import Qwen3
from spec_plugins.models.smollm3 import SmolLM3

BUILDERS: dict[str, type[Llama]] = {
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Llama,
    "Phi3ForCausalLM": Phi3,
    "Qwen2ForCausalLM": Llama,
    "Qwen3ForCausalLM": Qwen3,
    "SmolLM3ForCausalLM": SmolLM3,
}

_STANDARD = nn.Linear, NativeLinear, IntegerLinear, nn.Embedding, nn.ModuleList, nn.Dropout
_AUTOCAST = "autocast is on"
_REPLACED = "its forward is wrapped, as for mixed precision, or other code of it has been replaced"
_DROPOUT = "dropout is on"
AVOIDABLE = _AUTOCAST, _REPLACED, _DROPOUT  # what a trainer leaves behind, and its user can undo


def unsupported_reason(traits: ModelTraits) -> str | None:
    """Return what would make the model's own forward differ from its builder's program. The graph checks tensors."""
    model = traits.model
    modules = traits.modules
    source = type(model).__module__
    if not traits.is_whole_on_cpu:
        return "the model does not lie whole in this CPU's memory"
    if native.cpu() is None:
        return "the kernels do not run on this CPU"
    if traits.name not in BUILDERS or not source.startswith("transformers."):
        return f"{traits.name} is not one of the families that it describes"
    if compat.is_autocast(traits.input_device):
        return _AUTOCAST
    if compat.has_dispatch_mode():
        return "a dispatch mode is watching PyTorch's operators"
    if traits.has_forward_hooks:
        return "the model has forward hooks"
    for kind in dict.fromkeys(map(type, modules)):
        if kind not in _STANDARD and kind.__module__ != source and kind.__name__ not in ACTIVATIONS:
            return f"the model has a layer of type {kind.__name__} from {kind.__module__.partition('.')[0]}"
    if code.is_custom(modules, model) or code.is_patched(modules):
        return _REPLACED
    if any(vars(module).get("config", model.config) is not model.config for module in modules):
        return "a part of the model has a config of its own"
    if traits.has_dropout:
        return _DROPOUT
    return None
