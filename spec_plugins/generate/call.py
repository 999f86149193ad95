"""Run one prepared `generate` call on the engine, with a request for each row."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from spec_plugins.api import Verifier
from spec_plugins.engine.builder import EngineBuilder
from spec_plugins.generate.output import OutputProcessor, has_observer
from spec_plugins.generate.scheduler import ColumnScheduler
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import Conditions, ExecutionPlan, Feature
from spec_plugins.request import EncoderInput, Request, SamplingParams
from spec_plugins.runner.parallel import ParallelRunner, run_worker
from spec_plugins.runner.prefill import ModelInputs, Prefill
from spec_plugins.runner.ranks import Ranks
from spec_plugins.runner.target import Target, TargetRunner
from spec_plugins.sampling.noise import Noise
from spec_plugins.sampling.pipeline import LogitsPipeline
from spec_plugins.sampling.processors import for_row, is_stateless
from spec_plugins.stats import Speculation, note_path


@dataclass(frozen=True, kw_only=True)
class GenerateCall:
    """What `generate` has prepared, and what the engine needs to decode it."""

    traits: ModelTraits
    inputs: ModelInputs
    params: SamplingParams
    processors: Any
    criteria: Any
    streamer: Any
    encoder_inputs: Tensor | None  # with a row for each row of the output
    returns_cache: bool
    verifier: Verifier
    builder: EngineBuilder
    ranks: Ranks | None
    stats: Speculation
    warn_once: Callable[[str], None]

    def run(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """Return the model's inputs with the final cache, and what `OutputProcessor.finish` does, or () on a worker."""
        builder, is_driver = self.builder, self.ranks is None or self.ranks.is_driver
        probe = builder.probe(self.inputs, self.params.max_new_tokens)
        prefill, verdict = probe.prefill(self.params.output_hidden_states or builder.reads_hidden_states, self.stats)
        conditions = Conditions(
            **prefill.conditions(prefill.length + self.params.max_new_tokens),
            engine=builder.factory.engine,
            verdict=verdict,
            batch_size=len(self.inputs.ids),
            has_steering_hooks=probe.has_steering_hooks,
            returns_cache=self.returns_cache,
            ids_on_other_device=self.inputs.ids.device != self.traits.input_device,
            verifier=self.verifier,
            shares_noise=self._shares_noise,
            stateful_processor=next((type(each).__name__ for each in self.processors if not is_stateless(each)), None),
            has_observer=has_observer(self.criteria, self.streamer),
        )
        plan = ExecutionPlan.make(conditions)
        self._note_paths(plan)
        target = TargetRunner(range(len(self.inputs.ids)), prefill, plan, builder.factory, self.returns_cache)
        with probe.noting_faults():
            if self.ranks is None:
                result = self._decode(plan, prefill, target)
            elif is_driver:
                with (driver := ParallelRunner(target, self.ranks)).sharing_errors():
                    result = self._decode(plan, prefill, driver)
            else:
                run_worker(target, self.ranks)
                result = ()
        self.stats.target_passes += probe.num_watched_passes
        return prefill.model_kwargs, result

    @property
    def _shares_noise(self) -> bool:
        return self.verifier.shares_noise and self.params.do_sample

    def _decode(self, plan: ExecutionPlan, prefill: Prefill, target: Target) -> tuple[Any, ...]:
        stats, on_device = self.stats, plan.allows(Feature.DEVICE_VERIFY)
        with ExitStack() as stack:  # the cache may be the caller's, so even an interrupt leaves no draft in it
            stack.callback(target.close, 0)  # does nothing once the engine has closed it
            rows = self._requests()
            stats.origins += [row.origins for row in rows]
            output = OutputProcessor(self.inputs, self.params, prefill, self.criteria, self.streamer, on_device)
            lockstep = len(rows) == 1 or not plan.allows(Feature.RAGGED)
            scheduler = ColumnScheduler(rows, self.processors, output, lockstep, self.returns_cache)
            engine = self.builder.build(plan, scheduler, prefill, self.params.max_new_tokens, lambda *_: target)
            stack.callback(engine.close)
            engine.add_prefilled(rows, prefill)
            prefill.hidden_states.clear()  # a long prompt's are large
            while engine.has_unfinished_requests:
                engine.step()
        result = output.finish()

        # Classifier-free guidance makes a pass of its own for each token.
        guidance = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor
        extra_passes = sum(isinstance(processor, guidance) for processor in self.processors)
        stats.new_tokens += sum(len(row.origins) for row in rows)
        stats.target_passes += output.num_emitted * extra_passes
        stats.row_passes += [row.num_passes + len(row.origins) * extra_passes for row in rows]
        self._note_unused_drafters(plan)
        return result

    def _requests(self) -> list[Request]:
        ids = self.inputs.ids
        noise = Noise(len(ids), ids.device) if self._shares_noise else None
        return [
            Request(
                inputs=self.inputs,
                row=row,
                params=self.params,
                pipeline=LogitsPipeline([for_row(each, row) for each in self.processors], ids[row, None]),
                verifier=self.verifier,
                noise=noise,
                encoder_input=self._encoder_input(row),
            )
            for row in range(len(ids))
        ]

    def _encoder_input(self, row: int) -> EncoderInput | None:
        if self.encoder_inputs is None:
            return None
        inputs, mask = self.encoder_inputs[row, None], self.inputs.model_kwargs.get("attention_mask")
        mask = None if mask is None else mask[row, None]
        if self.traits.model.main_input_name != "input_ids":
            return EncoderInput(inputs, mask, [])
        return EncoderInput(inputs, mask, (inputs[0] if mask is None else inputs[mask.to(inputs.device) != 0]).tolist())

    def _note_paths(self, plan: ExecutionPlan) -> None:
        """The runners note their own paths, which a failed graph capture may still change."""
        parts = [("verify", Feature.DEVICE_VERIFY, "device", "host"), ("shape", Feature.TREES, "tree", "chain")]
        if len(self.inputs.ids) > 1:
            parts.append(("rows", Feature.RAGGED, "apart", "in step"))
        if self.verifier.needs_whole_draft and self.params.do_sample and not plan.allows(Feature.DEVICE_VERIFY):
            parts.append(("rule", Feature.BLOCK_VERIFY, "block", "position"))
        for part, feature, on, off in parts:
            note_path(self.stats, part, on if plan.allows(feature) else off, plan.reasons.get(feature))
        if reason := plan.reasons.get(Feature.DRAFTS):
            note_path(self.stats, "target", "plain", reason)
            if self.builder.team:
                self.warn_once(f"Speculative decoding does not serve this model: {reason}. Decoding plainly.")

    def _note_unused_drafters(self, plan: ExecutionPlan) -> None:
        for drafter in self.builder.team:
            if drafter.failure:
                self.stats.reasons[drafter.name] = drafter.failure
                self.warn_once(f"The drafter {drafter.name!r} stopped drafting: {drafter.failure}")
            elif not (drafter.is_free or drafter.was_asked):
                reason = "it was not expected to save as much time as it costs (a number in draft_tokens forces it)"
                self.stats.reasons[drafter.name] = (
                    reason if plan.allows(Feature.DRAFTS) else "the target decodes plainly"
                )
