"""Assemble one speculative call from its config, and run it as `generate`'s decoding method."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, costs, loop, traits
from spec_plugins.call import Call
from spec_plugins.config import AssistantConfig
from spec_plugins.drafting import team
from spec_plugins.drafting.member import Member
from spec_plugins.drafting.planner import Planner
from spec_plugins.drafting.rounds import Drafting
from spec_plugins.drafting.runners import Source
from spec_plugins.drafting.turns import Lane, Setting
from spec_plugins.errors import ConfigError
from spec_plugins.generators import OwnGenerators
from spec_plugins.judging import ByPosition, judge_for
from spec_plugins.output import Output
from spec_plugins.probe import Probe
from spec_plugins.probe.samples import Sample
from spec_plugins.protocols import Drafter, Verifier
from spec_plugins.registry import Kind, name_of, registry
from spec_plugins.running.paths import Runners
from spec_plugins.running.ranks import LeadingTarget, Ranks, follow
from spec_plugins.running.target import Target, Verdict
from spec_plugins.running.workspaces import Pool
from spec_plugins.stats import Speculation, note_path, timed
from spec_plugins.store import Store


def resolve(config: AssistantConfig, sampling: bool, store: Store) -> tuple[Drafter, Verifier]:
    """The plugins that `config` names, or the error that says what is wrong with it."""
    drafter = _plugin("drafter", config.drafter, config.drafter_options, store)
    chosen = config.verifier if config.verifier is not None else "rejection" if sampling else "greedy"
    verifier = _plugin("verifier", chosen, config.verifier_options, store)
    if sampling and not verifier.supports_sampling:
        raise ConfigError(
            f"The verifier {name_of(chosen)!r} cannot sample, and this call has do_sample=True (perhaps from the "
            "model's generation_config). Use the verifier 'rejection', or pass do_sample=False."
        )
    return drafter, verifier


class Decoding:
    """The `custom_generate` callable for one `generate`. Whisper's runs it once for each stretch of audio."""

    def __init__(
        self,
        model: Any,
        config: AssistantConfig,
        arguments: Mapping[str, Any],
        copies: int,
        plugins: Store,
        store: Store,
        warn_once: Callable[[str], None],
    ) -> None:
        """Starts the drafter, so that one that cannot serve says so before anything is streamed."""
        self.stats = Speculation()
        self._config, self._plugins, self._warn_once = config, plugins, warn_once
        self._streamer = arguments.get("streamer")  # transformers does not hand it on
        self._cache_is_given = compat.given_cache(arguments) is not None
        engine = config.engine if config.draft_tokens else replace(config.engine, calibrate=False)
        self._runners = Runners(engine, lambda: plugins.get(Pool, Pool), self.stats)
        self._call = Call(model, arguments, copies, self._runners, store)
        shares_noise = resolve(config, False, plugins)[1].shares_noise
        self._apart: AbstractContextManager[Any] = OwnGenerators() if shares_noise else nullcontext()
        self._ranks = Ranks.of(model)
        self._unused: list[list[Member]] = []
        if self._ranks is None:
            self._unused.append(self._start())
        else:
            self._ranks.on_leader(lambda: self._unused.append(self._start()))

    def run(self, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """`generate`, with this as its decoding method."""
        if self._ranks is None:
            return generate(**arguments | {"custom_generate": self})
        with self._ranks.meeting() as self._meet, self._ranks.streaming(arguments) as own:
            return generate(**own | {"custom_generate": self})

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor,
        **inputs: Any,
    ) -> Any:
        returned = self._cache_is_given or bool(generation_config.return_dict_in_generate)
        output = Output(input_ids, generation_config, logits_processor, stopping_criteria, self._streamer, returned)
        copies = len(input_ids) // len(inputs_tensor)
        source = Source(inputs_tensor.repeat_interleave(copies, 0), inputs.get("attention_mask"))
        mask = inputs.get(traits.mask_key(model))
        if self._ranks is not None:
            self._meet()
        with timed(self.stats, "setup"):
            sample, kept = Sample(input_ids, inputs, generation_config), self._plugins.get(Probe, dict[Any, Any])
            # A hook is safe in single steps, and the ranks of a sharded target need not have the same ones.
            with_hooks = bool(self._config.draft_tokens) and self._ranks is None
            self._probe = Probe(model, self._runners.engine, sample, output.limit, with_hooks, kept)
            shard = (model, self._runners, inputs, returned, self._probe.before_the_prompt())
        if self._ranks is None:
            self._decode(target := Target(*shard), output, generation_config, mask, source)
        elif self._ranks.leads:
            with (target := LeadingTarget(self._ranks, *shard)).sharing_errors():
                self._decode(target, output, generation_config, mask, source)
        else:
            self._prefill(target := Target(*shard), input_ids, generation_config)
            with self._probe.noting_faults():
                follow(target, self._ranks)
        result = output.ids.to(output.device), output.scores, output.logits
        if self._ranks is not None:
            result = self._ranks.share_tensors(result, output.device)
            vars(self.stats).update(self._ranks.share(vars(self.stats)))
            if output.sampling:
                self._ranks.share_generators()
        if not generation_config.return_dict_in_generate:
            return result[0]
        return compat.generate_output(model, *result, target.cache)

    def _decode(self, target: Target, output: Output, settings: Any, mask: Tensor | None, source: Source) -> None:
        config, stats, model, prompt = self._config, self.stats, self._call.target, output.ids
        stats.origins += [row.origins for row in output.rows]
        try:
            _, verifier = resolve(config, output.sampling, self._plugins)
            if verifier.shares_noise and output.sampling:
                output.share_noise()
            members = self._unused.pop() if self._unused else self._start()
            for place, member in enumerate(members):
                with self._apart:
                    member.begin(len(prompt), place, output)
            logits = self._prefill(target, prompt, settings)
            loop.first_token(ByPosition(verifier, output, list(logits)), output)
            output.in_step = output.in_step or not target.allows_ragged_rows(output.limit)
            judge = judge_for(target, verifier, output, stats)
            lanes = self._lanes(model, prompt, mask, source)
            self._call._begun = target, [lane.tokens for lane in lanes], source
            drafting = self._drafting(target, output, members, lanes, prompt.shape[1])
            with self._probe.noting_faults():
                loop.speculate(target, drafting, judge, output, stats)
        finally:  # the cache may be the caller's, so even an interrupt leaves no draft in it
            self._call._begun = None
            target.close(max(0, output.settled - 1))
            self._runners.close()
        output.end_stream()
        stats.new_tokens += output.new_tokens
        stats.target_passes += target.passes + self._probe.seen_passes + output.settled * output.passes_per_token
        stats.row_passes += [row.passes + len(row.origins) * output.passes_per_token for row in output.rows]
        self._report_unused(members, target.verdict)

    def _prefill(self, target: Target, prompt: Tensor, settings: Any) -> Tensor:
        """Read the prompt, and have the model probed if it is new. Returns the logits after the prompt."""
        with timed(self.stats, "prompt"), self._probe.watching_hooks():
            logits = target.read_prompt(prompt, settings)
        with timed(self.stats, "setup"):
            verdict = self._probe.verdict()
        target.begin(verdict)
        if cause := target.verdict.blocks:
            note_path(self.stats, "target", "plain", cause)
            if self._config.draft_tokens:
                self._warn_once(f"Speculative decoding does not serve this model: {cause}. Decoding plainly.")
        return logits

    def _report_unused(self, members: list[Member], verdict: Verdict) -> None:
        for member in members:
            if member.failure:
                self.stats.reasons[member.name] = member.failure
                self._warn_once(f"The drafter {member.name!r} stopped drafting: {member.failure}")
            elif member.state.cost and not member.asked:
                unpaid = "it was not expected to save as much time as it costs (a number in draft_tokens forces it)"
                self.stats.reasons[member.name] = "the target decodes plainly" if verdict.blocks else unpaid

    def _start(self) -> list[Member]:
        def find(config: AssistantConfig) -> Drafter:
            return _plugin("drafter", config.drafter, config.drafter_options, self._plugins)

        with timed(self.stats, "setup"), torch.no_grad(), self._apart:
            return team.start(self._config, self._call, find) if self._config.draft_tokens else []

    def _drafting(
        self, target: Target, output: Output, members: list[Member], lanes: list[Lane], prompt: int
    ) -> Drafting:
        cause = target.tree_obstacle(output.limit) or output.step_obstacle
        note_path(self.stats, "shape", "chain" if cause else "tree", cause)
        if len(lanes) > 1:
            note_path(self.stats, "rows", "in step" if output.rows_wait else "apart", None)
        with timed(self.stats, "setup"):
            round_costs = costs.RoundCosts(self._call._target_cost, len(lanes), prompt)
        planner = Planner(self._config.draft_tokens, round_costs, members, output)
        setting = Setting(lanes, planner, output, traits.placeholders(self._call.target), branches=not cause)
        return Drafting(setting, self._apart, self.stats)

    def _lanes(self, model: Any, ids: Tensor, mask: Tensor | None, source: Source) -> list[Lane]:
        reads_text = model.config.is_encoder_decoder and self._call._has_source and model.main_input_name == "input_ids"
        sources = _unpadded(source.inputs, source.mask) if reads_text else [[] for _ in ids]
        return list(map(Lane, _unpadded(ids, mask), sources))


def _unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    """The mask may also cover a cache, or embeddings, that come before `ids`."""
    if mask is None or mask.shape[1] < ids.shape[1]:
        return ids.tolist()
    kept = mask[:, mask.shape[1] - ids.shape[1] :].to(ids.device) != 0
    return [row[keep].tolist() for row, keep in zip(ids, kept, strict=True)]


def _plugin(kind: Kind, chosen: Any, options: Mapping[str, Any], store: Store) -> Any:
    if not isinstance(chosen, str):
        return chosen
    entry = registry().find(kind, chosen)
    return store.get((entry, options), lambda: entry.create(_copied(options)))


def _copied(value: Any) -> Any:
    """A plugin outlives the call, so it must not share a list that the caller may go on to change."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    return type(value)(value if set(map(type, value)) == {int} else map(_copied, value))  # ids may be millions
