"""What EAGLE-3's and DFlash's networks share: their config, their vocabulary, and loading with checks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Qwen3Config
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding  # supports every RoPE type, and partial RoPE

from spec_plugins import ConfigError, UnsupportedError

from .checkpoint import Checkpoint, target_matrix

Head = TypeVar("Head", bound="HeadModel")
Settings = Mapping[str, Any]  # a head's config, with its nested tables flattened

_NESTED = ("transformer_layer_config", "eagle_config", "dflash_config")
_REQUIRED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL = ("hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings")
_UNUSED = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")  # these serve training alone
_VOCAB_SLACK = 0.01  # a fine-tuned target may have a few tokens more than the one that the head was trained on
_LISTED = 4  # tensor names in one error message


class HeadModel(PreTrainedModel):
    """The base of a head's network. Its `config` has Qwen3's settings for the layers, and the subclass's own."""

    config_class = Qwen3Config
    _supports_sdpa = True

    embeddings: Tensor  # [vocab, width]; not a parameter, so that a quantized copy shares it unchanged
    target_ids: Tensor | None  # the target's token id for each logit, if the head has a smaller vocabulary

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.fc = nn.Linear(len(config.target_layers) * config.target_hidden_size, config.hidden_size, bias=False)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.register_buffer("target_ids", None, persistent=False)
        with torch.device("cpu"):
            self.rotary = Phi3RotaryEmbedding(config)

    @classmethod
    def own_settings(cls, settings: Settings, names: Collection[str], target_depth: int) -> dict[str, Any]:
        """Return the subclass's part of the config, with `target_layers` and `qk_norm`.

        `names` are those of the checkpoint's tensors.
        """
        raise NotImplementedError

    @staticmethod
    def renamed(name: str) -> str:
        """Return a saved tensor's name in this class."""
        return name

    @classmethod
    def load(cls: type[Head], checkpoint: Checkpoint, target: Any, target_layers: Sequence[int], device: str) -> Head:
        """Return the head on `device`. It takes the target's embeddings and output layer if it has none."""
        settings = dict(checkpoint.config)
        text = target.config.get_text_config(decoder=True)
        tensors = {cls.renamed(name): tensor for name, tensor in checkpoint.tensors().items()}
        with checkpoint.explained():
            for table in _NESTED:
                settings.update(settings.get(table) or {})
            settings = {key: value for key, value in settings.items() if value is not None}
            if "quantization_config" in checkpoint.config:
                raise UnsupportedError(f"The head {checkpoint.name!r} is saved quantized. Give one in floats.")
            # z-lab's heads, whose config repeats Gemma's logit softcap, read scaled embeddings.
            # Heads from SpecForge and speculators do not.
            if text.model_type.startswith("gemma4") and checkpoint.config.get("final_logit_softcapping"):
                settings.setdefault("input_embedding_scale", text.hidden_size**0.5)
            own = cls.own_settings(settings, tensors.keys(), text.num_hidden_layers)
            if target_layers:
                own["target_layers"] = list(target_layers)
            config = _config(settings, own)
            if problem := _target_mismatch(config, {} if target_layers else settings, text):
                raise ConfigError(f"The head {checkpoint.name!r} is for another target: {problem}.")
            with torch.device("meta"):
                head = cls(config)
        head._fill(tensors, target, checkpoint.name)
        head.embeddings = head.embeddings.to(device)
        return head.to(device).eval().requires_grad_(False)

    def get_input_embeddings(self) -> None:
        """Return None, since the embeddings are a plain tensor and not a module."""

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """Embed `tokens`. An id outside the head's vocabulary is clamped, which spoils a draft and nothing else."""
        ids = torch.as_tensor(tokens, device=self.embeddings.device).clamp(0, len(self.embeddings) - 1)
        return self.embeddings[ids].to(self.norm.weight)

    def in_target_vocab(self, logits: Tensor) -> Tensor:
        if self.target_ids is None:
            return logits
        target_logits = logits.new_full((*logits.shape[:-1], self.config.vocab_size), -torch.inf)
        return target_logits.index_copy_(-1, self.target_ids, logits)

    def _fill(self, tensors: dict[str, Tensor], target: Any, name: str) -> None:
        config = self.config
        is_reduced = config.draft_vocab_size != config.vocab_size
        shapes = {key: tuple(tensor.shape) for key, tensor in self.state_dict().items()}
        shapes["embed_tokens.weight"] = config.vocab_size, config.hidden_size
        borrowed = {"embed_tokens.weight": False}  # what the target can supply, and whether that is its output layer
        if is_reduced:
            shapes["d2t"] = (config.draft_vocab_size,)
        else:
            borrowed["lm_head.weight"] = True
        for key in borrowed.keys() - tensors.keys():
            tensors[key] = _resized(target_matrix(target, output=borrowed[key]), config.vocab_size)
        unused = [key for key in tensors if key in _UNUSED or "rotary_emb" in key or (key == "d2t" and not is_reduced)]
        tensors = {key: tensor for key, tensor in tensors.items() if key not in unused}
        if problem := _tensor_mismatch(shapes, tensors):
            raise ConfigError(f"The head {name!r} {problem}.")
        if is_reduced:
            self.target_ids = ids = tensors.pop("d2t").long().cpu() + torch.arange(config.draft_vocab_size)
            if ids.min() < 0 or ids.max() >= config.vocab_size:
                raise ConfigError(f"The head {name!r} has a d2t that leads outside the target's vocabulary.")
        self.embeddings = tensors.pop("embed_tokens.weight")
        # A head that was trained in bfloat16 may overflow in float16.
        dtype = tensors["layers.0.mlp.up_proj.weight"].dtype if target.dtype is torch.float16 else target.dtype
        self.load_state_dict({key: tensor.to(dtype) for key, tensor in tensors.items()}, assign=True)


def _config(settings: Settings, own: Mapping[str, Any]) -> Any:
    sizes = {key: settings[key] for key in _REQUIRED} | {key: settings[key] for key in _OPTIONAL if key in settings}
    num_heads = sizes["num_attention_heads"]
    width = sizes["hidden_size"]
    rope: Any = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    rope = {"rope_theta": settings.get("rope_theta", 10000.0), **rope.get("sliding_attention", rope)}
    rope.setdefault("partial_rotary_factor", settings.get("partial_rotary_factor", 1.0))
    rope["rope_type"] = rope.get("rope_type") or rope.pop("type", "default")
    rope["rope_type"] = rope["rope_type"].replace("mrope", "default")  # on text, M-RoPE's three axes agree
    config = Qwen3Config(
        **sizes,
        num_key_value_heads=settings.get("num_key_value_heads", num_heads),
        head_dim=settings.get("head_dim", width // num_heads),
        rope_parameters=rope,
        layer_types=settings.get("layer_types", ["full_attention"] * sizes["num_hidden_layers"]),
        use_sliding_window=True,
        sliding_window=settings.get("sliding_window"),
    )
    config.update(
        {
            "target_hidden_size": settings.get("target_hidden_size", width),
            "draft_vocab_size": settings.get("draft_vocab_size", config.vocab_size),
            **own,
        }
    )
    return config


def _target_mismatch(config: Any, settings: Settings, target: Any) -> str | None:
    depth = target.num_hidden_layers
    if config.target_hidden_size != target.hidden_size:
        return f"it reads hidden states of width {config.target_hidden_size}, and this one has {target.hidden_size}"
    if abs(config.vocab_size - target.vocab_size) > _VOCAB_SLACK * target.vocab_size:
        return f"its vocabulary has {config.vocab_size} tokens, and this one's has {target.vocab_size}"
    # Some exporters include a multi-token prediction layer, and some give the number of hidden states the head reads.
    if settings.get("num_target_layers", depth) not in (depth, depth + 1, len(config.target_layers)):
        return f"that has {settings['num_target_layers']} layers, and this one has {depth}"
    if not all(0 <= index <= depth for index in config.target_layers):
        return f"it reads the hidden states {config.target_layers}, and this one has {depth} layers"
    return None


def _tensor_mismatch(shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]) -> str | None:
    def listed(names: Collection[str]) -> str:
        rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        return ", ".join(sorted(names)[:_LISTED]) + rest

    if missing := shapes.keys() - tensors.keys():
        return f"lacks {listed(missing)}"
    if unknown := tensors.keys() - shapes.keys():
        return f"has tensors that its config does not call for: {listed(unknown)}"
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            return f"has {name} as {list(tensors[name].shape)}, and its settings call for {list(shape)}"
    return None


def _resized(matrix: Tensor, rows: int) -> Tensor:
    return matrix[:rows] if len(matrix) >= rows else nn.functional.pad(matrix, (0, 0, 0, rows - len(matrix)))
