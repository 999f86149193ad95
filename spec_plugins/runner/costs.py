"""What a forward pass costs: from a measured table of seconds by tokens, or else from a prior and the model's size."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from torch import nn

from spec_plugins.config import EngineConfig
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import routing
from spec_plugins.kernels.quantized_experts import QuantizedExperts
from spec_plugins.runner import calibration
from spec_plugins.runner.expert_costs import Mixture
from spec_plugins.runner.static import buckets

_OFFLOAD_FACTOR = 4  # fetching an offloaded weight and reading it, against reading it
_ROW_SHARE = 0.03  # of a pass, that a further row costs where a pass is nearly flat
_BLOCK_SHARE = 0.15  # of the overhead, that a pass over more than one token adds
_NATIVE_SHARE = 0.05  # of the overhead, that the native step leaves
ASKING_SECONDS = 2e-4  # to ask one drafter for one row, and to weigh its answer
_CONTEXT_STEP = 128  # tokens after which the costs are worked out again
_LOGITS_BYTES = 96 << 20  # that the logits of one pass may take

# LLM.int8's launches, against those of a float step: for one token, and for a block with one more for each token.
_INT8_STEP = 1.3
_INT8_BLOCK = 2.3

PASS_TOKENS = (*buckets.WIDTHS, 2 * buckets.WIDTHS[-1], 4 * buckets.WIDTHS[-1])
# From a model, its settings and the bytes of its weights to the seconds of a whole pass for each of `PASS_TOKENS`.
TimePasses = Callable[[ModelTraits, EngineConfig, int], list[float] | None]


@dataclass(frozen=True)
class _Device:
    bytes_a_second: float
    flops: float
    layer_seconds: float  # Python and kernel launches for one layer
    token_seconds: float = 0  # to process and sample one entry of a row's logits
    sampling_seconds: float = 0  # to launch that for a whole batch


# The prior: typical devices. Only ratios matter. A Llama launches 42 operators for a layer, and 20 to sample.
_CPU = _Device(14e9, 1e11, 1.2e-3, token_seconds=2e-8)
_ACCELERATOR = _Device(2e12, 1e14, 42 * 6e-6, sampling_seconds=20 * 6e-6)
_WITH_GRAPHS = replace(_ACCELERATOR, layer_seconds=42 * 2e-6)


class ModelCost:
    """Seconds for one pass of a model."""

    def __init__(
        self, traits: ModelTraits, engine: EngineConfig, is_native: bool, time_passes: TimePasses | None = None
    ) -> None:
        config = traits.config
        self.on_cpu = traits.input_device.type == "cpu"
        self._device = device = _CPU if self.on_cpu else _WITH_GRAPHS if engine.graphs else _ACCELERATOR
        layers = getattr(config, "num_hidden_layers", 1)
        self._overhead = layers * device.layer_seconds
        if is_native:
            self._overhead *= _NATIVE_SHARE
        self._sampling = getattr(config, "vocab_size", 0) * device.token_seconds
        held, offloaded, experts = _weight_bytes(traits)
        self._experts = experts / device.bytes_a_second
        self._mixture = Mixture.of(config)
        self._reading = (held + _OFFLOAD_FACTOR * offloaded) / device.bytes_a_second
        # Fetching offloaded weights takes no longer for more rows.
        ridge = max(1.0, device.flops / device.bytes_a_second)
        self._flat_rows = routing.flat_rows(traits, engine.kernels) if self.on_cpu else ridge
        self._flat_rows *= (held + _OFFLOAD_FACTOR * offloaded) / max(1, held + offloaded)
        self._row = _ROW_SHARE * held / device.bytes_a_second * (1 if self.on_cpu else 0.1)
        self._has_llm_int8 = traits.has_llm_int8
        self._pads = not self.on_cpu and engine.is_static_on(traits.input_device) and not traits.has_llm_int8
        self._linear_seconds = self._pass_seconds = None
        if engine.calibrate and self.on_cpu:
            self._linear_seconds = calibration.linear_seconds(
                traits, engine.kernels, held + is_native * experts, is_native
            )
            if is_native and self._linear_seconds:  # that has timed the experts too
                self._mixture = None
        elif engine.calibrate and time_passes:
            self._pass_seconds = time_passes(traits, engine, held + experts)
        self.is_timed_whole = self._pass_seconds is not None
        width = getattr(config, "hidden_size", 0)
        heads = getattr(config, "num_attention_heads", None) or 1
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads if isinstance(heads, int) else 1
        # Outside a graph, transformers writes a copy of the keys for each query head, and attention reads that.
        copies = 2 * (shared < 1 and not self.on_cpu and (engine.compile or not engine.graphs))
        self._cache_read = 2 * layers * width * (shared + copies) * traits.dtype.itemsize / device.bytes_a_second
        self._attending = 4 * layers * width / device.flops

    def __call__(self, rows: int, width: int, context: int, from_prior: bool = False) -> float:
        """Return them for `rows` rows that hold `context` tokens, and read `width` more."""
        width = buckets.width_for(width) if self._pads else width
        tokens = rows * width
        attention = rows * context * (self._cache_read + width * self._attending)
        sampling = rows * self._sampling + self._device.sampling_seconds
        if self._pass_seconds is not None and not from_prior:
            return _interpolated(PASS_TOKENS, self._pass_seconds, tokens) + attention + sampling
        work = self._linear(tokens) + attention
        if self._mixture:
            work += self._experts * self._mixture.share_read(tokens)
        overhead = self._overhead * (1 + _BLOCK_SHARE * (width > 1))
        if self.on_cpu:
            return overhead + work + sampling
        if self._has_llm_int8:  # it waits for the device in every layer, and attends a position at a time
            return self._overhead * (_INT8_BLOCK + tokens if tokens > 1 else _INT8_STEP) + work + sampling
        return max(overhead, work) + sampling  # the host launches while the device works

    def _linear(self, tokens: int) -> float:
        if self._linear_seconds is None:
            return self._reading * max(1.0, tokens / self._flat_rows) + self._row * (tokens - 1)
        return _interpolated(calibration.ROWS, self._linear_seconds, tokens)


def _interpolated(counts: Sequence[int], seconds: Sequence[float], tokens: int) -> float:
    if tokens >= counts[-1]:
        return seconds[-1] * tokens / counts[-1]
    high = bisect(counts, tokens)
    share = (tokens - counts[high - 1]) / (counts[high] - counts[high - 1])
    return seconds[high - 1] + share * (seconds[high] - seconds[high - 1])


class RoundCosts:
    """The cost of the target's pass by `query_len`, in plain steps at the present batch size and context length."""

    def __init__(
        self, cost: Callable[[int, int, int], float], batch_size: int, prompt_length: int, is_timed_whole: bool = False
    ) -> None:
        """If it `is_timed_whole`, `cost` comes from the model's own passes, with their overhead."""
        self._cost = cost
        self._prompt_length = prompt_length
        self.is_timed_whole = is_timed_whole
        self._batch_size = batch_size
        self._context = prompt_length
        self._seconds: dict[int, float] = {}

    def resize(self, batch_size: int, prompt_length: int, new_tokens: int) -> None:
        context = max(prompt_length, self._prompt_length) + new_tokens - new_tokens % _CONTEXT_STEP
        if (batch_size, context) != (self._batch_size, self._context):
            self._batch_size = batch_size
            self._context = context
            self._seconds = {}

    def __call__(self, query_len: int) -> float:
        return self._seconds_for(query_len) / self._seconds_for(1)

    @property
    def asking(self) -> float:
        """The cost of asking one drafter for every row, whatever it answers."""
        return self._batch_size * ASKING_SECONDS / self._seconds_for(1)

    def slope(self, query_len: int) -> float:
        """Return what one more token costs a pass of about this length."""
        low = max(1, query_len - 1)
        high = query_len + 2
        return (self(high) - self(low)) / (high - low)

    def _seconds_for(self, query_len: int) -> float:
        if query_len not in self._seconds:
            self._seconds[query_len] = self._cost(self._batch_size, query_len, self._context)
        return self._seconds[query_len]


def max_query_len(rows: int, vocab_size: int) -> int:
    """Return how many positions of each row may get logits in one pass. A draft of two always fits."""
    return max(3, _LOGITS_BYTES // (4 * rows * vocab_size))


def _weight_bytes(traits: ModelTraits) -> tuple[int, int, int]:
    """Return the bytes in memory, offloaded, and in fused experts. A step reads only one row of an embedding."""
    embedding = traits.model.get_input_embeddings()
    mixture = Mixture.of(traits.config)
    stacks = {layer for module in traits.modules if isinstance(module, QuantizedExperts) for layer in module.modules()}
    sizes = [0, 0, 0]
    for module in traits.step_modules:
        if module is embedding or isinstance(module, nn.Embedding):
            continue
        for tensor in chain(module._parameters.values(), module._buffers.values()):
            if tensor is not None:
                is_fused = mixture is not None and tensor.dim() == 3 and len(tensor) == mixture.num_experts
                sizes[1 if tensor.is_meta else 2 * (is_fused or module in stacks)] += (
                    tensor.numel() * tensor.element_size()
                )
    return sizes[0], sizes[1], sizes[2]
