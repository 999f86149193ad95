"""Give a model the mix of ggml's types that a Q4_K_M file has, so that it takes no more bytes than that file.

The loss is lower than the file's, since each weight's error counts by the size of the input that it meets.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import products
from spec_plugins.kernels.block_layers import BlockEmbedding, BlockLinear
from spec_plugins.kernels.block_rounding import round_to_tiles
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.quantized_experts import PROJECTIONS, QuantizedExperts, stacked
from spec_plugins.kernels.sizes import GROUP, TILE
from spec_plugins.models import BUILDERS
from spec_plugins.quantization import equalization, experts, weights

_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for a width that is no whole number of blocks
_SENSITIVE = re.compile(r"\.(\d+)\..*\b(?:v_proj|down_proj)$")  # with the index of the layer


def block_layers(
    traits: ModelTraits, modules: Sequence[Any], input_sizes: Mapping[nn.Module, Tensor]
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield the `modules` that can be rounded, the output layer and the embeddings, each with its new layer."""
    paths = {module: path for path, module in traits.model.named_modules()}
    depth = getattr(traits.config, "num_hidden_layers", 1)
    head = traits.model.get_output_embeddings()
    owners = {
        stack: module for module in paths if isinstance(module, QuantizedExperts) for stack in module.stacks.values()
    }
    for module in modules:
        ggml_type = _type_for(paths[module], depth)
        if experts.is_quantizable(module):
            stacks = []
            for name in PROJECTIONS:
                weight = stacked(getattr(module, name), module.is_transposed)
                stacks.append(_stack(weight, module.num_experts, _type_for(f"{paths[module]}.{name}", depth)))
            yield module, QuantizedExperts(module, *stacks)
        elif module in owners:  # experts that have 8 bits
            yield module, _stack(module.dequantized(), owners[module].num_experts, ggml_type)
        elif module is not head and (layer := _linear(module, ggml_type, traits, input_sizes)):
            yield module, layer
    # Other models' code may read these weights in each pass, which would unpack them whole.
    if type(traits.tower).__name__ in BUILDERS and not traits.is_multimodal:
        yield from _vocabulary_layers(traits, input_sizes)


def _type_for(path: str, depth: int) -> str:
    """The values and the MLP's output get more bits in the first and last eighth of the layers, and in every third."""
    if not (found := _SENSITIVE.search(path)):
        return "Q4_K"
    index = int(found[1])
    return "Q4_K" if depth // 8 <= index < 7 * depth // 8 and (index - depth // 8) % 3 != 2 else "Q6_K"


def _rounded(ggml_type: str, weight: Tensor, sizes: Tensor | None = None) -> tuple[str, Tensor]:
    if weight.shape[1] % BLOCK_FORMATS[ggml_type].columns:
        ggml_type = _FALLBACKS[ggml_type]
    return ggml_type, round_to_tiles(ggml_type, weight, None if sizes is None else equalization.importance(sizes))


def _linear(
    module: Any, ggml_type: str, traits: ModelTraits, input_sizes: Mapping[nn.Module, Tensor]
) -> BlockLinear | None:
    weight = weights.float_weight(module, traits.dtype)
    if weight is None or not products.fits(*weight.shape):
        return None
    return BlockLinear(*_rounded(ggml_type, weight, input_sizes.get(module)), len(weight), weight.dtype, module.bias)


def _stack(weight: Tensor, num_experts: int, ggml_type: str) -> nn.Module:
    if len(weight) // num_experts % TILE:  # an expert must start a tile
        return experts.stacked_layer(weight, 4, rounds_inputs=True)
    return BlockLinear(*_rounded(ggml_type, weight), len(weight), weight.dtype)


def _vocabulary_layers(
    traits: ModelTraits, input_sizes: Mapping[nn.Module, Tensor]
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield the output layer and the embeddings. If the two are tied, they share their tiles."""
    head = traits.model.get_output_embeddings()
    tokens = traits.model.get_input_embeddings()
    if type(head) is not nn.Linear or not _is_plain(tokens):
        return
    is_tied = head.weight is tokens.weight
    if not (layer := _linear(head, "Q6_K", traits, input_sizes)):
        return
    yield head, layer
    for embedding in dict.fromkeys([tokens, getattr(traits.tower, "embed_tokens_per_layer", tokens)]):  # Gemma 4's
        table = embedding.weight
        if table.shape[1] % GROUP == 0:
            stored = (layer.ggml_type, layer.codes) if is_tied and embedding is tokens else _rounded("Q4_K", table)
            scale = getattr(embedding, "scalar_embed_scale", None)
            yield embedding, BlockEmbedding(*stored, len(table), table.dtype, scale)


def _is_plain(embedding: Any) -> bool:
    """Return whether it only looks rows up, and perhaps scales them as Gemma's does."""
    return (type(embedding) is nn.Embedding or hasattr(embedding, "scalar_embed_scale")) and embedding.max_norm is None
