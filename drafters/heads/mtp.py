"""Load the multi-token prediction layers that transformers leaves in the target's checkpoint.

Layer i at position t reads the output of the layer before it at t, and the token at t + 1 + i. The first reads the
target's last hidden state. A model with a single such layer drafts further from that layer's output, as EAGLE does.
"""

import copy
import weakref
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from spec_plugins import Call, ConfigError, UnsupportedError

from .._shared import Bits, for_drafting
from .checkpoint import Checkpoint, target_matrix

MAX_DEPTH = 8  # of the draft of a model with a single layer

_IGNORED = "_keys_to_ignore_on_load_unexpected"


def num_layers(target: Any) -> int:
    """Return the number of MTP layers by the target's config. A checkpoint that was saved again lacks their weights."""
    config = target.config.get_text_config(decoder=True)
    if count := getattr(config, "num_mtp_layers", None):
        return count
    # transformers does not expect MTP layers in these families, and some of their configs omit the count.
    if config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4")):
        return getattr(config, "mtp_num_hidden_layers", 1)
    is_sparse_deepseek = config.model_type in ("deepseek_v32", "deepseek_v4", "glm_moe_dsa")
    return getattr(config, "num_nextn_predict_layers", 1) if is_sparse_deepseek else 0


def cached_layers(call: Call, bits: Bits) -> Any:
    """Return transformers' `MtpModel` for the target. It is loaded once, and a failure is remembered too."""

    def load() -> Any:
        try:
            # Widening to float32 would double the memory of the layers' experts.
            layers = for_drafting(_load(call.target, call.device), bits, widen=False)
        except (ConfigError, UnsupportedError) as error:
            return str(error)
        cache_types = {type(layer) for layer in DynamicCache(config=layers.config).layers}
        if cache_types == {DynamicLayer} and len(layers.layers) <= MAX_DEPTH:
            return _with_static_shapes(layers, call.target)
        for layer in layers.layers:  # GLM's blocks also return the keys that their indexer chose
            layer.mtp_block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)
        return layers

    shared = nn.ModuleList([call.target.get_input_embeddings(), call.target.get_output_embeddings()])
    layers_or_error = call.cached(("mtp", bits, str(call.device)), load, call.version(shared))
    if isinstance(layers_or_error, str):
        raise UnsupportedError(layers_or_error)
    return layers_or_error


def _load(target: Any, device: torch.device) -> Any:
    from transformers import modeling_layers  # imported late: `auto` imports mtp.py, and most targets have no MTP

    name = type(target).__name__
    if not num_layers(target):
        raise UnsupportedError(f"This {name} has no multi-token prediction layers. Draft with 'auto' instead.")
    if not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        raise UnsupportedError("Multi-token prediction layers need a later transformers.")
    if hasattr(target.get_decoder(), "hc_head"):
        raise UnsupportedError(f"transformers has no module for the multi-token prediction layers of a {name}.")
    layers = (_from_gguf if hasattr(target, "gguf_file") else _from_checkpoint)(modeling_layers.MtpModel, target)
    layers.embed_tokens = _whole(target, output=False)
    layers.shared_head = _whole(target, output=True)
    layers.mixers = nn.ModuleList(map(_take_mixer, layers.layers))
    return layers.to(device).eval().requires_grad_(False)


def _from_checkpoint(kind: Any, target: Any) -> Any:
    checkpoint = Checkpoint.of_target(target)
    if "quantization_config" in checkpoint.config:
        raise UnsupportedError(f"The multi-token prediction layers of {checkpoint.name!r} are saved quantized.")
    with checkpoint.explained():
        return kind.from_pretrained(_stand_in(target, checkpoint.name))


def _from_gguf(kind: Any, target: Any) -> Any:
    stand_in = _stand_in(target, target.name_or_path)
    with torch.device("meta"):
        layers = kind(stand_in, num_layers(target))
    target.fill_mtp_layers(layers.layers.to(target.dtype))
    return layers


def _with_static_shapes(layers: Any, target: Any) -> Any:
    """Set `layers.kv_shapes` from a pass over one token, and let a KV cache supply its own attention masks."""
    if hasattr(target.get_decoder(), "hyper_connection_mixer"):  # its hidden state has several residual streams
        return layers
    cache = DynamicCache(config=layers.config)
    like = next(weight for weight in layers.parameters() if weight.dim() == 1)
    hidden = like.new_zeros((1, 1, layers.config.hidden_size))
    zero = like.new_zeros((1, 1), dtype=torch.long)
    for index in range(len(layers.layers)):
        layers.forward_layer(index, hidden, zero, cache, input_ids=zero)
    tensors = (tensor for layer in cache.layers[: len(layers.layers)] for tensor in (layer.keys, layer.values))
    layers.kv_shapes = [(tensor.shape[1], tensor.shape[3], tensor.dtype) for tensor in tensors]
    layers.create_masks_for_mtp_layer = partial(_masks, weakref.proxy(layers))
    return layers


def _masks(layers: Any, index: int, embeddings: Tensor, cache: Any, positions: Tensor) -> dict[str, Any]:
    masks = getattr(cache, "masks", None)
    return masks or layers.__class__.create_masks_for_mtp_layer(layers, index, embeddings, cache, positions)


def logits_of(layers: Any, index: int, hidden: Tensor) -> Tensor:
    """Return [rows, vocab] for the output [rows, width] of the layer at `index`."""
    return layers._project_to_logits(layers.mixers[index](hidden[:, None]))[:, 0]  # noqa: SLF001


def _stand_in(target: Any, folder: str) -> Any:
    """Return a shallow copy of `target`, from which transformers learns where the layers are and what they are like."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    stand_in = copy.copy(target)
    decoder = target.get_decoder()
    count = num_layers(target)
    # Loading may initialize the modules that the layers share with the target, so it does not get the target's own.
    rotary = getattr(decoder, "rotary_emb", None)
    mixer = {name: module for name, module in decoder.named_children() if name == "hyper_connection_mixer"}
    decoder = SimpleNamespace(layers=decoder.layers, rotary_emb=rotary and type(rotary)(rotary.config), **mixer)
    vars(stand_in).update(get_decoder=lambda: decoder, get_input_embeddings=nn.Identity, lm_head=nn.Identity())
    vars(stand_in)["config"] = copy.deepcopy(target.config)
    config = stand_in.config.get_text_config(decoder=True)
    stand_in.config.name_or_path = folder
    stand_in.config.dtype = target.dtype
    config.dtype = target.dtype
    if not getattr(config, "num_mtp_layers", None):  # a layout that transformers reads but does not expect
        attention = "indexed_attention" if "indexed_attention" in config.layer_types else "full_attention"
        config.update({"num_mtp_layers": count, "mtp_layer_types": [attention] * count})
        config.mtp_mlp_layer_types = getattr(config, "mlp_layer_types", [])[-1:] * count
        # The target has only the conversions that its own weights needed, and its experts may have come fused.
        vars(stand_in)["_weight_conversions"] = get_checkpoint_conversion_mapping(config.model_type) or []
    # transformers knows the MTP layers' tensor names only for the depths of the published checkpoints.
    numbered = [rf"layers\.{config.num_hidden_layers + index}\." for index in range(count)]
    vars(stand_in)[_IGNORED] = [*(getattr(target, _IGNORED) or ()), *numbered]
    return stand_in


def _take_mixer(layer: Any) -> nn.Module:
    """Remove and return the mixer with which a Qwen4 layer joins its residual streams into one for the logits.

    The layer then returns all of its streams, which the next step reads.
    """
    mixer = getattr(layer, "hyper_connection_mixer", nn.Identity())
    layer.hyper_connection_mixer = nn.Identity()
    return mixer


def _whole(target: Any, output: bool) -> nn.Module:
    """Return a plain module with the target's embedding or `output` matrix.

    The target's own module may be sharded or offloaded, or have hooks.
    """
    own = target.get_output_embeddings() if output else target.get_input_embeddings()
    if hasattr(own, "ggml_type"):  # share the packed weights, and leave the hooks behind
        packed = copy.copy(own)
        vars(packed).update(vars(nn.Module()), _buffers=dict(own._buffers))
        return packed
    matrix = target_matrix(target, output)
    vocab, width = matrix.shape
    with torch.device("meta"):
        plain = nn.Linear(width, vocab, bias=False) if output else nn.Embedding(vocab, width)
    plain.weight = nn.Parameter(matrix, requires_grad=False)
    return plain
