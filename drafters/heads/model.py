"""What EAGLE-3's and DFlash's networks share: their config, their vocabulary, and loading with checks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Qwen3Config
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding  # it takes every kind, partial ones included

from spec_plugins import ConfigError, UnsupportedError

from .checkpoint import Checkpoint, target_matrix

Head = TypeVar("Head", bound="HeadModel")
Settings = Mapping[str, Any]  # a head's config, with its nested tables flattened

_NESTED = ("transformer_layer_config", "eagle_config", "dflash_config")
_REQUIRED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL = ("hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings")
_UNUSED = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")  # these serve training alone
_VOCAB_SLACK = 0.01  # a fine-tuned target may have a few tokens more than the one that the head was trained on
_LISTED = 4


class HeadModel(PreTrainedModel):
    """`config` has Qwen3's settings for the layers, and a subclass's own."""

    config_class = Qwen3Config
    _supports_sdpa = True

    embeddings: Tensor  # [vocab, width]; no parameter, so that a quantized copy shares it as it is
    target_ids: Tensor | None  # of each logit, where the head has a smaller vocabulary than the target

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
        settings, text = dict(checkpoint.config), target.config.get_text_config(decoder=True)
        tensors = {cls.renamed(name): each for name, each in checkpoint.tensors().items()}
        with checkpoint.explained():
            for table in _NESTED:
                settings.update(settings.get(table) or {})
            settings = {key: value for key, value in settings.items() if value is not None}
            if "quantization_config" in checkpoint.config:
                raise UnsupportedError(f"The head {checkpoint.name!r} is saved quantized. Give one in floats.")
            # z-lab's heads, which repeat Gemma's cap, read scaled embeddings. SpecForge's and speculators' do not.
            if text.model_type.startswith("gemma4") and checkpoint.config.get("final_logit_softcapping"):
                settings.setdefault("input_embedding_scale", text.hidden_size**0.5)
            own = cls.own_settings(settings, tensors.keys(), text.num_hidden_layers)
            config = _config(settings, own | ({"target_layers": list(target_layers)} if target_layers else {}))
            if problem := _target_mismatch(config, {} if target_layers else settings, text):
                raise ConfigError(f"The head {checkpoint.name!r} is for another target: {problem}.")
            with torch.device("meta"):
                head = cls(config)
        head._fill(tensors, target, checkpoint.name)
        head.embeddings = head.embeddings.to(device)
        return head.to(device).eval().requires_grad_(False)

    def get_input_embeddings(self) -> None:
        """They are no module."""

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """A token that the head does not know is read as another. That spoils a draft, and nothing else."""
        ids = torch.as_tensor(tokens, device=self.embeddings.device).clamp(0, len(self.embeddings) - 1)
        return self.embeddings[ids].to(self.norm.weight)

    def in_target_vocab(self, logits: Tensor) -> Tensor:
        if self.target_ids is None:
            return logits
        whole = logits.new_full((*logits.shape[:-1], self.config.vocab_size), -torch.inf)
        return whole.index_copy_(-1, self.target_ids, logits)

    def _fill(self, tensors: dict[str, Tensor], target: Any, name: str) -> None:
        config, is_reduced = self.config, self.config.draft_vocab_size != self.config.vocab_size
        shapes = {key: tuple(each.shape) for key, each in self.state_dict().items()}
        shapes["embed_tokens.weight"] = config.vocab_size, config.hidden_size
        shapes |= {"d2t": (config.draft_vocab_size,)} if is_reduced else {}
        borrowed = {"embed_tokens.weight": False} | ({} if is_reduced else {"lm_head.weight": True})
        for key in borrowed.keys() - tensors.keys():
            tensors[key] = _resized(target_matrix(target, output=borrowed[key]), config.vocab_size)
        unused = [key for key in tensors if key in _UNUSED or "rotary_emb" in key or (key == "d2t" and not is_reduced)]
        tensors = {key: each for key, each in tensors.items() if key not in unused}
        if problem := _tensor_mismatch(shapes, tensors):
            raise ConfigError(f"The head {name!r} {problem}.")
        if is_reduced:
            self.target_ids = ids = tensors.pop("d2t").long().cpu() + torch.arange(config.draft_vocab_size)
            if ids.min() < 0 or ids.max() >= config.vocab_size:
                raise ConfigError(f"The head {name!r} has a d2t that leads outside the target's vocabulary.")
        self.embeddings = tensors.pop("embed_tokens.weight")
        # A head that was trained in bfloat16 may overflow in float16.
        dtype = tensors["layers.0.mlp.up_proj.weight"].dtype if target.dtype is torch.float16 else target.dtype
        self.load_state_dict({key: each.to(dtype) for key, each in tensors.items()}, assign=True)


def _config(settings: Settings, own: Mapping[str, Any]) -> Any:
    sizes = {key: settings[key] for key in _REQUIRED} | {key: settings[key] for key in _OPTIONAL if key in settings}
    heads, width = sizes["num_attention_heads"], sizes["hidden_size"]
    rope: Any = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    rope = {"rope_theta": settings.get("rope_theta", 10000.0), **rope.get("sliding_attention", rope)}
    rope.setdefault("partial_rotary_factor", settings.get("partial_rotary_factor", 1.0))
    rope["rope_type"] = rope.get("rope_type") or rope.pop("type", "default")
    rope["rope_type"] = rope["rope_type"].replace("mrope", "default")  # on text, its three axes agree
    config = Qwen3Config(
        **sizes,
        num_key_value_heads=settings.get("num_key_value_heads", heads),
        head_dim=settings.get("head_dim", width // heads),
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
    # Some exporters count a multi-token layer too, and some count the hidden states that the head reads.
    if settings.get("num_target_layers", depth) not in (depth, depth + 1, len(config.target_layers)):
        return f"that has {settings['num_target_layers']} layers, and this one has {depth}"
    if not all(0 <= each <= depth for each in config.target_layers):
        return f"it reads the hidden states {config.target_layers}, and this one has {depth} layers"
    return None


def _tensor_mismatch(shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]) -> str | None:
    def listed(names: Collection[str]) -> str:
        return ", ".join(sorted(names)[:_LISTED]) + (f" and {len(names) - _LISTED} more" * (len(names) > _LISTED))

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
