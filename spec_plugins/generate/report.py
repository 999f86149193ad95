"""Fill in a call's `Speculation`, and warn of what ran more slowly than the caller asked for."""

from collections.abc import Callable, Sequence

from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor

from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.stats import Speculation, note_path


def note_paths(stats: Speculation, plan: ExecutionPlan, rows: Sequence[Request]) -> None:
    """The runners note their own paths, which a failed graph capture may still change."""
    parts = [("verify", Feature.DEVICE_VERIFY, "device", "host"), ("shape", Feature.TREES, "tree", "chain")]
    if len(rows) > 1:
        parts.append(("rows", Feature.RAGGED, "apart", "in step"))
    if (
        rows[0].sampling.verifier.needs_whole_draft
        and rows[0].params.do_sample
        and not plan.allows(Feature.DEVICE_VERIFY)
    ):
        parts.append(("rule", Feature.BLOCK_VERIFY, "block", "position"))
    for part, feature, on, off in parts:
        note_path(stats, part, on if plan.allows(feature) else off, plan.reasons.get(feature))
    if reason := plan.reasons.get(Feature.DRAFTS):
        note_path(stats, "target", "plain", reason)


def note_counts(stats: Speculation, call: PreparedCall, rows: Sequence[Request], num_columns: int) -> None:
    """Classifier-free guidance makes a pass of its own for each token."""
    guides = sum(isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor) for processor in call.processors)
    stats.new_tokens += sum(len(row.origins) for row in rows)
    stats.target_passes += num_columns * guides
    stats.row_passes += [row.usage.num_passes + len(row.origins) * guides for row in rows]


def note_unused(
    stats: Speculation, plan: ExecutionPlan, team: Sequence[DrafterSlot], warn: Callable[[str], None]
) -> None:
    for drafter in team:
        if drafter.failure:
            stats.reasons[drafter.name] = drafter.failure
            warn(drafter.failure_warning)
        elif not (drafter.is_free or drafter.was_asked):
            reason = "it was not expected to save as much time as it costs (a number in draft_tokens forces it)"
            stats.reasons[drafter.name] = reason if plan.allows(Feature.DRAFTS) else "the target decodes plainly"
