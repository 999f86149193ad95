"""Run a pass of static shape: as a graph where that is asked for and works, or else operator by operator."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from spec_plugins.config import EngineConfig
from spec_plugins.hf import code, compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.runner.static import graphs
from spec_plugins.runner.static.graphs import Pass
from spec_plugins.runner.static.grouped_attention import GroupedAttention
from spec_plugins.runner.static.workspaces import Workspace, WorkspacePool
from spec_plugins.stats import Speculation, note_path
from spec_plugins.utils.transfers import to_device


@dataclass(frozen=True)
class StaticContext:
    """What the static passes of one call share."""

    engine: EngineConfig
    pool: WorkspacePool
    stats: Speculation
    max_draft_len: int | None = None  # the policy's limit; None outside a call, where no width is known ahead
    is_adaptive: bool = False  # if so, a large batch gets shorter drafts
    _examined: dict[ModelTraits, tuple[str | None, Hashable]] = field(default_factory=dict)

    def run(
        self,
        traits: ModelTraits,
        part: str,
        workspace: Workspace,
        key: Hashable,
        function: Pass,
        inputs: Sequence[Tensor],
        compiled: Pass | None = None,
    ) -> tuple[Tensor, ...]:
        """Return `function(*inputs)`, or the result of its `compiled` form, and note the path that `part` took."""
        model = traits.model
        device = traits.input_device
        inputs = [to_device(tensor, device) for tensor in inputs]
        outputs = None
        reason, layout = self._examine(traits)
        failures = self.pool.history(model).failures
        reason = reason or failures.get(layout)
        if not reason:
            if model not in workspace.captures or workspace.captures[model].layout != layout:
                workspace.captures[model] = graphs.Captures(layout, device)
            grouped = partial(_with_grouped_attention, function)
            try:
                outputs = workspace.captures[model].replay(key, compiled or grouped, grouped, inputs)
            except graphs.CaptureError as error:
                reason = failures[layout] = str(error)
                self.pool.drop_idle(model)
                if self.max_draft_len is not None:  # a calibration leaves the warning to the call
                    warnings.warn(f"{traits.name} runs without CUDA graphs: {reason}.", stacklevel=1)
        path = "static" if reason else "graph"
        note_path(self.stats, part, f"compiled {path}" if compiled else path, reason)
        if outputs is None:
            workspace.captures.pop(model, None)
            outputs = (compiled or function)(*inputs)
        return outputs

    def _examine(self, traits: ModelTraits) -> tuple[str | None, Hashable]:
        """Return why the model is not to be captured, or else a hash of all that its graphs depend on."""
        if traits not in self._examined:
            model = traits.model
            reason = graphs.unsupported_reason(traits) if self.engine.graphs else "engine.graphs is off"
            settings = self.engine.compile, compat.attention_backend(model)
            key = None if reason else hash((settings, frozenset(code.facts(traits)), *fingerprints.layout(model)))
            self._examined[traits] = reason, key
        return self._examined[traits]


def _with_grouped_attention(function: Pass, *inputs: Tensor) -> tuple[Tensor, ...]:
    with GroupedAttention():
        return function(*inputs)
