"""Decide, once for each call, which features run, and record why each of the others does not.

`rules` is the only place where features exclude each other. docs/features.md shows it as a table.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from spec_plugins.api.verifier import Verifier
from spec_plugins.config import EngineConfig
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits

_TEXT_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", compat.CACHE_KEY}
_ENCODER_INPUTS = {"encoder_outputs", "decoder_attention_mask", "decoder_position_ids"}


class Feature(Enum):
    DRAFTS = "drafts"  # the target reads several tokens in one pass
    RAGGED = "rows apart"  # each row of a batch has its own accepted length
    LEAVE = "rows leave"  # a finished row leaves the batch
    JOIN = "rows join"  # a request joins a running batch
    TREES = "trees"
    NATIVE = "native"  # a pass is one native program
    STATIC = "static"  # passes of a few fixed shapes
    DEVICE_DRAFT = "draft on device"  # the host waits once for a whole draft
    DEVICE_VERIFY = "verify on device"  # and once for the verifier
    BLOCK_VERIFY = "block rule"  # a verifier that needs the whole draft gets it on the host


DRAFTS, RAGGED, LEAVE, JOIN, TREES, NATIVE, STATIC, DEVICE_DRAFT, DEVICE_VERIFY, BLOCK_VERIFY = Feature


@dataclass(frozen=True)
class Verdict:
    """The probe's findings: for each kind of pass that the model gets wrong, the reason."""

    blocks: str | None = None
    ragged_rows: str | None = None
    changing_batch: str | None = None
    trees: str | None = None
    static_shapes: str | None = None
    native: str | None = None
    chunks: str | None = None  # a prompt that is read in parts

    @property
    def whole_prompts(self) -> str | None:
        """Why a prompt must be read in one pass, and never from a cache that another pass has filled."""
        return self.blocks or self.chunks


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """All that the plan depends on. The defaults rule nothing out."""

    traits: ModelTraits
    engine: EngineConfig
    model_kwargs: Mapping[str, Any]
    verdict: Verdict = Verdict()
    native_reason: str | None = None  # why the native runner cannot take the model
    batch_size: int = 1
    has_rows: bool = False  # the KV cache is contiguous rows, as transformers' own prefill leaves it
    cache_is_aligned: bool = True  # it holds one position for each token of the prompt
    counts_own_positions: bool = False  # the model takes position ids, and a padded prompt came without them
    crosses_boundary: bool = False  # the length limit lies past one of the model's `Boundaries`
    is_past_boundary: bool = False  # the longest prompt lies past one
    returns_cache: bool = False
    ids_on_other_device: bool = False
    verifier: Verifier | None = None
    shares_noise: bool = False  # the call samples, with a verifier that shares plain decoding's noise
    stateful_processor: str | None = None  # the class name of the first
    has_observer: bool = False  # a streamer or a custom stopping criterion
    settings_by_request: bool = False  # each request has its own sampling settings


@dataclass(frozen=True)
class ExecutionPlan:
    reasons: dict[Feature, str] = field(default_factory=dict)  # for each feature that is off

    @classmethod
    def make(cls, conditions: Conditions) -> "ExecutionPlan":
        plan = cls()
        for reason, disables, applies in rules(conditions, plan):
            for feature in disables if applies else ():
                plan.reasons.setdefault(feature, applies if isinstance(applies, str) else reason)
        return plan

    def allows(self, feature: Feature) -> bool:
        return feature not in self.reasons


def other_input(inputs: Mapping[str, Any]) -> str | None:
    """Return a reason that names an input of the model other than text and an encoder's output."""
    known = _TEXT_INPUTS | _ENCODER_INPUTS
    others = {name for name, value in inputs.items() if isinstance(value, Tensor | Mapping | list | tuple)} - known
    if others or getattr(inputs.get("position_ids"), "ndim", 2) != 2:
        return f"the call has the input {min(others, default='position_ids')}"
    return None


def _without_media(traits: ModelTraits, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what a multimodal model turns into its text tower's embeddings and positions."""
    dropped = {*traits.media_arguments, "position_ids"} if traits.is_multimodal else set()
    return {name: value for name, value in inputs.items() if name not in dropped}


def _other_argument(inputs: Mapping[str, Any]) -> str | None:
    given = {name for name, value in inputs.items() if value is not None} - _TEXT_INPUTS - {"output_hidden_states"}
    if given or getattr(inputs.get("attention_mask"), "ndim", 2) != 2:
        return f"the call passes {min(given, default='a 4D attention_mask')} to the model"
    return None


def _lacks_choose_block(verifier: Verifier | None) -> str | None:
    """A subclass that overrides only `choose` means its own rule, not its parent's `choose_block`."""
    if verifier is None:
        return None
    owner = next(base for base in type(verifier).__mro__ if {"choose", "choose_block"} & vars(base).keys())
    has_its_own = owner is not Verifier and "choose_block" in vars(owner)
    return None if has_its_own else f"{type(verifier).__name__} has no choose_block"


_OWN_POSITIONS = (RAGGED, LEAVE, JOIN, TREES)  # these give a token a position of their own choosing
_OWN_MASKS = (TREES, NATIVE, STATIC)  # these make their own masks
_WHOLE_DRAFT = (DEVICE_VERIFY, BLOCK_VERIFY)  # these process all positions before any is accepted


def rules(call: Conditions, plan: ExecutionPlan) -> Iterator[tuple[str, tuple[Feature, ...], object]]:
    """Yield each rule's reason, the features that it turns off, and whether it applies; a string is a closer reason.

    `plan` holds the outcome of the rules so far.
    """
    traits = call.traits
    engine = call.engine
    verdict = call.verdict
    yield "the model fails the probe with a block", tuple(Feature), verdict.blocks
    device = traits.input_device
    misreads = call.batch_size > 1 and device.type == "mps" and torch.__version__ < "2.13"  # pytorch 184180
    yield "before torch 2.13, MPS misreads the attention mask of a batch", tuple(Feature), misreads
    yield "engine.static is off", (STATIC,), not engine.is_static_on(device)
    yield "the target is on a CPU, and engine.static is off", (DEVICE_DRAFT, DEVICE_VERIFY), not engine.stays_on(device)
    yield "engine.trees is off", (TREES,), not engine.trees
    yield "engine.fused is off", (NATIVE,), not engine.fused
    yield "engine.kernels is not auto", (NATIVE,), engine.kernels != "auto"
    yield "engine.static is on", (NATIVE,), engine.is_static

    # The model and its inputs, on the native runner.
    attention = compat.attention_backend(traits.model)
    windows = set(traits.cache_windows.values()) - {None}
    yield "the model is of another family, or has hooks or other code", (NATIVE,), call.native_reason
    yield "the model has an encoder", (JOIN, *_OWN_MASKS), traits.is_encoder_decoder
    yield "LLM.int8 picks its outliers anew in each pass", _OWN_MASKS, traits.has_llm_int8
    yield "the attention back end is neither sdpa nor eager", _OWN_MASKS, attention not in ("sdpa", "eager")
    yield "the model makes its own masks", _OWN_MASKS, not traits.has_standard_masks
    yield "the layers have windows of several lengths", _OWN_MASKS, len(windows) > 1
    yield "the model fails the probe on the native runner", (NATIVE,), verdict.native
    inputs = call.model_kwargs if call.has_rows else _without_media(traits, call.model_kwargs)
    yield "the call has other arguments for the model", (NATIVE,), other_input(inputs) or _other_argument(inputs)
    mask = call.model_kwargs.get("attention_mask") if plan.allows(NATIVE) and attention == "eager" else None
    yield "eager attention gets a prompt that ends in padding", (NATIVE,), mask is not None and not mask[:, -1].all()
    yield "transformers has read the prompt into recurrent states", (NATIVE,), call.has_rows and traits.is_recurrent

    # The model and its inputs, in the model's own code.
    is_eager = not plan.allows(NATIVE)
    yield "the cache does not hold one position for each token", _OWN_POSITIONS, not call.cache_is_aligned
    yield (
        "the model has recurrent or compressed layers, and is not native",
        (TREES, STATIC),
        is_eager and traits.is_recurrent,
    )
    is_rectangular = traits.is_recurrent and not traits.is_hybrid
    yield "its recurrent or compressed layers roll back only for the whole batch", _OWN_POSITIONS, is_rectangular
    yield "the model is offloaded", (STATIC,), traits.is_offloaded
    yield "engine.compile is on for a sharded model", (STATIC,), engine.compile and traits.is_sharded
    yield "the model takes no 4D mask, and is not native", (TREES, STATIC), is_eager and not traits.supports_4d_masks
    other = is_eager and other_input(call.model_kwargs)
    yield "the call has images or the like, and is not native", (LEAVE, JOIN, TREES, STATIC), other
    counts_positions = call.counts_own_positions or not traits.supports_ragged_rows
    yield "the model counts positions from the cache's length", _OWN_POSITIONS, counts_positions
    yield "the call may reach a change of RoPE frequencies, or the last position", _OWN_POSITIONS, call.crosses_boundary
    yield "the longest row sets every row's RoPE frequencies", (LEAVE, JOIN), call.is_past_boundary
    yield "peft's adapter_names has a value for each row", (LEAVE, JOIN), traits.has_adapters_by_row
    yield "the model fails the probe with rows of two lengths", _OWN_POSITIONS, verdict.ragged_rows
    yield "the model fails the probe when a row leaves", (LEAVE, JOIN), verdict.changing_batch
    yield "the model fails the probe with a tree", (TREES,), verdict.trees
    yield "the model fails the probe with static shapes", (STATIC,), verdict.static_shapes

    # The call's settings.
    yield "input_ids are on another device than the target", (DEVICE_VERIFY,), call.ids_on_other_device
    yield "the verifier has no choose_block", _WHOLE_DRAFT, _lacks_choose_block(call.verifier)
    yield "the verifier shares plain decoding's noise", (BLOCK_VERIFY,), call.shares_noise
    from_default_generator = call.shares_noise and not call.settings_by_request
    yield "shared noise is drawn a position at a time", (DEVICE_VERIFY,), from_default_generator
    stateful = call.stateful_processor and f"the processor {call.stateful_processor} may keep state"
    yield "a logits processor may keep state", (RAGGED, *_WHOLE_DRAFT), stateful
    too_early = "shared noise must not be drawn before a streamer or a custom criterion has heard the last token"
    yield too_early, (RAGGED,), call.shares_noise and call.has_observer
    yield "the cache is returned, with every row's padding", (LEAVE,), call.returns_cache
    yield "the cache is returned, with recurrent states", (RAGGED,), call.returns_cache and traits.is_recurrent

    # What follows from the rules above.
    in_step = call.batch_size > 1 and not call.settings_by_request and not plan.allows(RAGGED)
    yield "the rows of a batch advance in step", (LEAVE, JOIN, TREES, BLOCK_VERIFY), in_step
    fixed_batch = plan.allows(STATIC) and not call.settings_by_request
    yield "static shapes would differ for each batch size", (LEAVE,), fixed_batch
    cuts_drafts = in_step and call.verifier is not None and call.verifier.needs_whole_draft
    yield "the verifier needs the whole draft, and the rows advance in step", (DEVICE_VERIFY,), cuts_drafts
