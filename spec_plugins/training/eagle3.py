"""An EAGLE-3 head for a target: its size, its vocabulary, its loss, and its files in speculators' layout."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaConfig

from spec_plugins.errors import UnsupportedError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.training.eagle3_network import Eagle3Network
from spec_plugins.training.examples import Example, distillation_loss
from spec_plugins.training.folder import absolute
from spec_plugins.training.student import Student

# The steps of a draft in training, and the loss weight of each step relative to the one before, as in the paper.
MAX_STEPS = 7
STEP_DECAY = 0.8
COVERAGE = 0.995  # the head's vocabulary holds this share of the target's probability
MAX_VOCAB = 32000
_SAMPLED_EXAMPLES = 2000
_MAX_POSITIONS = 131072
_BLOCK = 64


class Eagle3Student(Student):
    answering_share = 0.5
    learning_rate = 1e-3
    weight_decay = 0.1
    max_epochs = 12
    context_length = sys.maxsize

    def __init__(self, target: Any, draft_tokens: int, device: torch.device) -> None:
        super().__init__()
        traits = ModelTraits(target)
        if traits.has_residual_streams or hasattr(traits.config, "altup_num_inputs"):
            raise UnsupportedError(f"A head reads one residual stream, and {traits.name} has several. Give a --draft.")
        if traits.is_encoder_decoder:
            raise UnsupportedError(
                f"speculators' layout has no head for an encoder-decoder. Give {traits.name} a --draft."
            )
        self.baseline = {"draft_tokens": 0}
        self._target = traits
        self._device = device
        self._draft_tokens = draft_tokens
        depth = traits.config.num_hidden_layers
        self.target_layers = sorted({min(2, depth - 1), depth // 2, max(0, depth - 3)})

    @torch.no_grad()
    def prepare(self, examples: Sequence[Path]) -> None:
        target = self._target.model
        device = self._target.input_device
        embeddings = target.get_input_embeddings()(torch.arange(self._target.config.vocab_size, device=device))
        vocab_size, width = embeddings.shape
        mass, mean_squares = _statistics(examples, vocab_size)
        if mean_squares.shape != (len(self.target_layers) * width,):
            raise UnsupportedError(f"The hidden states of {self._target.name} are not as wide as its embeddings.")
        self._config = self._layer_config(vocab_size, width)
        self._vocabulary = _frequent(mass)
        output = _output_rows(target, width, self._vocabulary, device)
        tap_scales = (mean_squares + 0.01 * mean_squares.median() + 1e-12).rsqrt()
        self.network = Eagle3Network(self._config, embeddings, output, tap_scales)
        draft_ids = torch.full((vocab_size,), -1).index_put((self._vocabulary,), torch.arange(len(self._vocabulary)))
        self.draft_ids = nn.Buffer(draft_ids, persistent=False)
        self.to(self._device)

    def forward(self, examples: Sequence[Example], temperature: float) -> Tensor:
        losses = []
        for step, logits in enumerate(self.network(examples, min(MAX_STEPS, self._draft_tokens))):
            ids = torch.cat([self.draft_ids[example.top_ids[step:]] for example in examples])
            target_logits = torch.cat([example.top_logits[step:] for example in examples])
            losses.append(STEP_DECAY**step * distillation_loss(logits, ids, target_logits, temperature))
        return torch.stack(losses).sum() / sum(STEP_DECAY**step for step in range(len(losses)))

    def save(self, folder: Path) -> None:
        target = self._target.model
        tensors = self.network.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * self.network.tap_scales
        dtype = torch.float32 if target.dtype is torch.float32 else torch.bfloat16
        tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in tensors.items()}
        if len(self._vocabulary) < len(self.draft_ids):
            tensors |= {"d2t": self._vocabulary - torch.arange(len(self._vocabulary)), "t2d": self.draft_ids.cpu() >= 0}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = {
            "architectures": ["Eagle3DraftModel"],
            "dtype": str(dtype).removeprefix("torch."),
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": self._draft_tokens}],
                "verifier": {"name_or_path": absolute(target.name_or_path), "architectures": [self._target.name]},
            },
            "transformer_layer_config": self._config.to_diff_dict(),
            "draft_vocab_size": len(self._vocabulary),
            "eagle_aux_hidden_state_layer_ids": self.target_layers,
            "norm_before_residual": True,
            "tie_word_embeddings": False,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    def _layer_config(self, vocab_size: int, width: int) -> Any:
        """Return a Llama layer as wide as the target, whatever the target's own layers are like."""
        head_size = math.gcd(width, 128)
        heads = width // head_size
        return LlamaConfig(
            vocab_size=vocab_size,
            hidden_size=width,
            intermediate_size=math.ceil(8 * width / 3 / _BLOCK) * _BLOCK,
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=next(heads // group for group in (4, 3, 2, 1) if heads % group == 0),
            head_dim=head_size,
            max_position_embeddings=min(_MAX_POSITIONS, self._target.context_length),
            rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
            bos_token_id=None,
            eos_token_id=None,
        )


def _statistics(examples: Sequence[Path], vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return the target's probability of each token in its answers, summed, and each tapped channel's mean square."""
    mass = torch.zeros(vocab_size)
    squares = []
    for example in map(Example.load, examples[:_SAMPLED_EXAMPLES]):
        mass += example.top_ids.flatten().bincount(example.top_logits.softmax(-1).flatten(), vocab_size)
        squares.append(example.taps[-len(example.top_ids) :].float().square().mean(0))
    return mass, torch.stack(squares).mean(0)


def _frequent(mass: Tensor) -> Tensor:
    """Return the ids of the head's vocabulary, in ascending order."""
    sorted_mass, ids = mass.sort(descending=True, stable=True)
    count = int((sorted_mass.cumsum(0) < COVERAGE * mass.sum()).sum()) + 1
    return ids[: min(MAX_VOCAB, math.ceil(count / _BLOCK) * _BLOCK)].sort().values


def _output_rows(target: Any, width: int, ids: Tensor, device: torch.device) -> Tensor:
    """Return rows of the output layer's matrix. Calling the layer gets past quantization, adapters and offloading."""
    layer = target.get_output_embeddings()
    basis = torch.eye(width, dtype=target.dtype, device=device)
    bias = layer(torch.zeros_like(basis[:1]))
    return torch.cat([(layer(part) - bias)[:, ids] for part in basis.split(256)]).T.contiguous()
