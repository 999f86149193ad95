"""What most architectures share. Each subclass undoes what llama.cpp's converter does for it."""

import re
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import AutoConfig

from spec_plugins.gguf.file import GgufFile, Stored

Settings = dict[str, Any]

_MLP = {f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_YARN = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


class Architecture(ABC):
    # The file's names, by the path of a module or of a tensor in its layer, or else in the model.
    names: ClassVar[dict[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{f"mlp.{path}": name for path, name in _MLP.items()},
        **{f"mlp.shared_expert.{path}": f"{name}_shexp" for path, name in _MLP.items()},
        **dict.fromkeys(["mlp.gate", "mlp.router", "block_sparse_moe.router", "router.proj"], "ffn_gate_inp"),
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }
    interleaves_gate_and_up = False  # in the rows of an expert

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.setting = file.setting
        self.num_mtp_layers = self.setting("nextn_predict_layers", 0)
        self.num_layers = self.setting("block_count") - self.num_mtp_layers
        self.num_experts = self.setting("expert_count", 0)
        if not 0 < self.num_layers <= self.num_layers + self.num_mtp_layers <= len(file.entries):
            raise file.error(f"it says that it has {self.num_layers} layers, and has {len(file.entries)} tensors")

    @property
    @abstractmethod
    def model_type(self) -> str: ...

    @cached_property
    def config(self) -> Any:
        return AutoConfig.for_model(self.model_type, **self.settings())

    @property
    def head_size(self) -> int:
        return self.setting("attention.key_length", self.setting("embedding_length") // self.num_heads)

    @property
    def num_heads(self) -> int:
        return self.setting("attention.head_count")

    def settings(self) -> Settings:
        """Return the keywords of the config."""
        return self.sizes() | {
            "num_key_value_heads": self.setting("attention.head_count_kv", self.num_heads),
            "head_dim": self.head_size,
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope(),
        }

    def sizes(self) -> Settings:
        return {
            "vocab_size": self.file.tensor("token_embd.weight").shape[0],
            "max_position_embeddings": self.setting("context_length"),
            "hidden_size": self.setting("embedding_length"),
            "intermediate_size": self.setting("feed_forward_length", 0),
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "tie_word_embeddings": "output.weight" not in self.file.entries,
            **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
        }

    def rope(self) -> Settings:
        rope: Settings = {"rope_type": "default", "rope_theta": self.setting("rope.freq_base", 1e4)}
        if (rotated := self.setting("rope.dimension_count", self.head_size)) != self.head_size:
            rope["partial_rotary_factor"] = rotated / self.head_size
        scaling = self.setting("rope.scaling.type", "linear")
        factor = self.setting("rope.scaling.factor", self.setting("rope.scale_linear", 0))
        if scaling == "yarn":
            given = {key: self.setting(f"rope.scaling.{name}", None) for key, name in _YARN.items()}
            rope |= {key: value for key, value in given.items() if value is not None}
            rope["original_max_position_embeddings"] = self.setting("rope.scaling.original_context_length")
        return rope | {"rope_type": scaling, "factor": factor} if factor and scaling != "none" else rope

    def mixture(self, count_key: str) -> Settings:
        if not self.num_experts:
            return {}
        return {count_key: self.num_experts, "num_experts_per_tok": self.setting("expert_used_count")}

    def layer_types(self, period: int, other: str = "sliding_attention") -> list[str]:
        """Every layer at the end of a `period` has full attention, unless the file has a pattern of its own."""
        key = "attention.sliding_window_pattern" if other == "sliding_attention" else "attention.recurrent_layers"
        pattern = self.setting(key, period)
        if isinstance(pattern, int):
            pattern = [(index + 1) % pattern for index in range(self.num_layers)]
        return [other if is_other else "full_attention" for is_other in pattern[: self.num_layers]]

    def has(self, name: str) -> bool:
        """Return whether any layer has a tensor with this name."""
        return any(key.endswith(f".{name}") for key in self.file.entries)

    def name_of(self, path: str) -> str:
        """Return the file's name for the tensor that has this path in the model."""
        match = re.fullmatch(r"(?:.*?\.(\d+)\.)?(.*)", path)
        assert match is not None
        layer, rest = match.groups()
        module, _, leaf = rest.rpartition(".")
        name = self.names.get(rest) or f"{self.names.get(module, module)}.{leaf}"
        return name if layer is None else f"blk.{layer}.{name}"

    def tensor(self, name: str) -> Stored:
        """Return a tensor by the file's name, with the order and the values that transformers has."""
        match = re.fullmatch(r"(blk\.\d+)\.attn_([qkv])\.(\w+)", name)
        if name in self.file.entries or match is None or f"{match[1]}.attn_qkv.{match[3]}" not in self.file.entries:
            return self.file.tensor(name)
        size = self.config.num_key_value_heads * self.head_size
        parts = {"q": slice(-2 * size), "k": slice(-2 * size, -size), "v": slice(-size, None)}
        return self.file.tensor(f"{match[1]}.attn_qkv.{match[3]}").rows(parts[match[2]])

    def expert_tensor(self, layer: int, projection: str, leaf: str) -> Stored:
        """Return a projection's "weight" [experts, outputs, inputs] or its "bias", for all of a layer's experts."""
        name = f"blk.{layer}.ffn_{{}}_exps.{leaf}".format
        if projection == "down_proj" or name("gate_up") in self.file.entries:
            return self.file.tensor(name(projection.removesuffix("_proj")))
        gate, up = (self.file.tensor(name(part)) for part in ("gate", "up"))
        if gate.type != up.type:
            gate, up = (Stored.of(self.file.floats(part)) for part in (gate, up))
        both = np.stack([gate.data, up.data], axis=2 if self.interleaves_gate_and_up else 1)
        return Stored(gate.type, both.reshape(len(both), -1, *both.shape[3:]))

    def input_groups(self, name: str) -> tuple[int, int] | None:
        """If the file has a weight's inputs as [members, groups, size], return the groups and their members."""
        return None

    def less_one(self, stored: Stored) -> Stored:
        """The converter adds the 1 of a norm that multiplies by `1 + weight`."""
        return Stored.of(self.file.floats(stored).to(torch.float32) - 1)


def regrouped(stored: Stored, *sizes: int, start: int = 0) -> Stored:
    """Reorder the rows from `start` on, which lie as [*sizes], into [sizes[0], sizes[2], sizes[1], ...]."""
    order = np.arange(len(stored.data))
    order[start:] = order[start:].reshape(sizes).swapaxes(1, 2).flatten()
    return stored.rows(order)
