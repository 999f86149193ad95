"""The architectures that the native runner takes. The probe holds each builder to the model's own code."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from spec_plugins.hf import code, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.block_layers import BlockEmbedding, BlockLinear
from spec_plugins.kernels.quantized import IntegerLinear, NativeLinear
from spec_plugins.kernels.quantized_experts import QuantizedExperts
from spec_plugins.models.builder import ACTIVATIONS, Builder
from spec_plugins.models.gemma import Gemma2, Gemma3
from spec_plugins.models.gemma4 import Gemma4
from spec_plugins.models.gpt2 import Gpt2
from spec_plugins.models.gpt_neox import GptNeoX
from spec_plugins.models.gpt_oss import GptOss
from spec_plugins.models.granite import Granite
from spec_plugins.models.llama import Llama
from spec_plugins.models.ministral3 import Ministral3
from spec_plugins.models.moe import Mixtral, Qwen3Moe
from spec_plugins.models.phi3 import Phi3
from spec_plugins.models.qwen3 import Qwen3
from spec_plugins.models.qwen3_5 import Qwen35
from spec_plugins.models.qwen_vl import Qwen2VL, Qwen3VL
from spec_plugins.models.smollm3 import SmolLM3
from spec_plugins.models.weights import is_lora

# By the class of the text tower, which holds the layers.
BUILDERS: dict[str, type[Builder]] = {
    "Gemma2Model": Gemma2,
    "Gemma3TextModel": Gemma3,
    "Gemma4TextModel": Gemma4,
    "Gemma4UnifiedTextModel": Gemma4,
    "GPT2Model": Gpt2,
    "GPTNeoXModel": GptNeoX,
    "GptOssModel": GptOss,
    "GraniteModel": Granite,
    "GraniteMoeModel": Granite,
    "LlamaModel": Llama,
    "Ministral3Model": Ministral3,
    "MistralModel": Llama,
    "MixtralModel": Mixtral,
    "Phi3Model": Phi3,
    "Qwen2Model": Llama,
    "Qwen2MoeModel": Mixtral,
    "Qwen2VLTextModel": Qwen2VL,
    "Qwen2_5_VLTextModel": Qwen2VL,
    "Qwen3Model": Qwen3,
    "Qwen3MoeModel": Qwen3Moe,
    "Qwen3VLMoeTextModel": Qwen3VL,
    "Qwen3VLTextModel": Qwen3VL,
    "Qwen3_5MoeTextModel": Qwen35,
    "Qwen3_5TextModel": Qwen35,
    "SmolLM3Model": SmolLM3,
}
# The multimodal model types whose wrapper only prepares the tower's inputs, and adds an output layer.
WRAPPERS = {
    *("gemma3", "gemma4", "gemma4_unified", "llava", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
}

_STANDARD = {
    *(nn.Conv1d, nn.Dropout, nn.Embedding, nn.LayerNorm, nn.Linear, nn.ModuleDict, nn.ModuleList, Conv1D),
    *(BlockEmbedding, BlockLinear, IntegerLinear, NativeLinear, QuantizedExperts),
}
_AUTOCAST = "autocast is on"
_REPLACED = "its forward is wrapped, or other code of it has been replaced"
_DROPOUT = "dropout is on"
AVOIDABLE = _AUTOCAST, _REPLACED, _DROPOUT  # what a trainer leaves behind, and its user can undo


def unsupported_reason(traits: ModelTraits) -> str | None:
    """Return what would make the model's own forward differ from its builder's program. The graph checks tensors."""
    model = traits.model
    if not traits.is_whole_on_cpu:
        return "the model does not lie whole in this CPU's memory"
    if native.cpu() is None:
        return "the kernels do not run on this CPU"
    if not _is_described(traits):
        return f"{traits.name} is not one of the families that it describes"
    if compat.is_autocast(traits.input_device):
        return _AUTOCAST
    if compat.has_dispatch_mode():
        return "a dispatch mode is watching PyTorch's operators"
    if traits.has_forward_hooks:
        return "the model has forward hooks"
    text_modules = [*traits.tower.modules(), *model.get_output_embeddings().modules()]
    if kind := _foreign_class(text_modules, type(traits.tower).__module__):
        return f"the model has a layer of type {kind.__name__} from {kind.__module__.partition('.')[0]}"
    if code.is_custom(traits.modules, model) or code.is_patched(traits.modules):
        return _REPLACED
    config = model.config.get_text_config(decoder=True)
    if any(vars(module).get("config", config) is not config for module in text_modules):
        return "a part of the model has a config of its own"
    if traits.has_experts and not compat.has_standard_experts(config):
        return "its experts run on a kernel that is not transformers' own"
    if traits.has_dropout:
        return _DROPOUT
    return None


def _is_described(traits: ModelTraits) -> bool:
    model = traits.model
    if traits.tower is None or type(traits.tower).__name__ not in BUILDERS:
        return False
    if not all(type(part).__module__.startswith("transformers.") for part in (model, traits.tower)):
        return False
    if traits.is_multimodal:
        return model.config.model_type in WRAPPERS
    return (
        traits.name.endswith(("ForCausalLM", "LMHeadModel")) and type(model).__module__ == type(traits.tower).__module__
    )


def _foreign_class(modules: list[nn.Module], source: str) -> type | None:
    """Return a class that no builder knows. `weights.linear` checks what a LoRA's wrapper holds."""
    adapters = {part for module in filter(is_lora, modules) for part in module.modules()}
    adapters -= {module.base_layer for module in filter(is_lora, modules)}
    kinds = dict.fromkeys(type(module) for module in modules if module not in adapters)
    is_known = (kind in _STANDARD or kind.__module__ == source or kind.__name__ in ACTIVATIONS for kind in kinds)
    return next((kind for kind, known in zip(kinds, is_known, strict=True) if not known), None)
