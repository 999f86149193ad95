"""Draw the drafts of several requests together: on the device, or else through each request's own sampler."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.api.drafter import BatchSampler, DraftRequest
from spec_plugins.errors import PluginError
from spec_plugins.request import by_settings
from spec_plugins.sampling.pipeline import BatchPipeline
from spec_plugins.spec_decode.sampler import DraftSampler, draw_from, shifted_by_noise
from spec_plugins.utils.transfers import download, to_device, upload

Requests = Sequence[DraftRequest | None]  # by the row of the drafter's logits; None for a padding row


def batch_sampler(requests: Requests) -> BatchSampler:
    return DeviceSampler.of(requests) or HostSampler(requests)


class HostSampler:
    """Implements `BatchSampler`. It reads each draw at once, so a draft can end where its drafter is unsure."""

    def __init__(self, requests: Requests) -> None:
        self._samplers = {row: request.sampler for row, request in enumerate(requests) if request is not None}
        self._drafts: list[list[int]] = [[] for _ in requests]

    def wants_more(self) -> bool:
        self._samplers = {row: sampler for row, sampler in self._samplers.items() if sampler.wants_more()}
        return bool(self._samplers)

    def draw(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:
        if allowed is not None:
            flags = allowed.tolist()
            self._samplers = {row: sampler for row, sampler in self._samplers.items() if flags[row]}
        for row, sampler in self._samplers.items():
            self._drafts[row].append(sampler.draw(logits[row]))
        return upload([draft[-1] if draft else 0 for draft in self._drafts], logits.device)

    def finish(self, *tensors: Tensor) -> tuple[list[list[int]], list[Tensor]]:
        return self._drafts, download(*tensors)


class _Group(NamedTuple):
    """Requests with the same sampling settings, so one call of each logits processor serves them all."""

    samplers: list[DraftSampler]
    rows: list[int]  # of the drafter's logits
    indices: Tensor | None  # `rows` on the device, or None if they are all the rows in order
    pipeline: BatchPipeline
    steps: list[tuple[Tensor, Tensor]]  # for each draw: the tokens [group], and their distributions [group, vocab]


class DeviceSampler:
    """Implements `BatchSampler` with no host sync before `finish`. The policy sets the drafts' length beforehand."""

    def __init__(self, samplers: Sequence[DraftSampler | None]) -> None:
        by_request = {sampler.request: (row, sampler) for row, sampler in enumerate(samplers) if sampler is not None}
        _, first = next(iter(by_request.values()))
        self._step = first.step
        self._num_rows = len(samplers)
        self._step.finish_device_draws()
        self._num_left = self._step.num_device_draws()
        self._step.device_sampler = self
        self._device = first.request.sampling.pipeline.device
        self._groups: list[_Group] = []
        for requests in by_settings(list(by_request)):
            rows = [by_request[request][0] for request in requests]
            members = [by_request[request][1] for request in requests]
            indices = None if rows == list(range(len(samplers))) else upload(rows, self._device)
            pipeline = BatchPipeline(
                [request.sampling.pipeline for request in requests], [sampler.new_tokens for sampler in members]
            )
            self._groups.append(_Group(members, rows, indices, pipeline, []))
        self._allowed: list[Tensor | None] = []  # the `allowed` mask of each draw
        self.drafts: list[list[int]] = [[] for _ in samplers]  # after `finish`: the draws that each request keeps
        self.tokens: list[list[int]] = [[] for _ in samplers]  # after `finish`: every token that `draw` returned

    @classmethod
    def of(cls, requests: Requests) -> "DeviceSampler | None":
        """Return None if the round is not on the device, or if a plugin has wrapped a sampler to see its draws."""
        samplers = [request.sampler for request in requests if request is not None]
        if not samplers or not all(
            isinstance(sampler, DraftSampler) and sampler.step.on_device for sampler in samplers
        ):
            return None
        if len(set(samplers)) < len(samplers):
            raise PluginError("A batch sampler takes each request once.")
        return cls([request and request.sampler for request in requests])  # type: ignore[misc]

    def wants_more(self) -> bool:
        return self._num_left > 0

    def draw(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:
        if self._step.device_sampler is not self:
            raise PluginError("A batch sampler draws nothing after `finish`, or after another sampler has drawn.")
        scores = self._step.vocabulary.sanitize(logits, self._device)
        drawn = torch.zeros(self._num_rows, dtype=torch.long, device=self._device)  # the drafter's own copy
        for group in self._groups:
            # Skip a full group, or its requests' use of their own generators would depend on other requests' limits.
            if len(group.steps) >= max(sampler.max_tokens - len(sampler.drawn) for sampler in group.samplers):
                continue
            tokens = self._draw(group, scores if group.indices is None else scores[group.indices])
            drawn = drawn.copy_(tokens) if group.indices is None else drawn.index_copy_(0, group.indices, tokens)
        self._allowed.append(None if allowed is None else allowed.clone())
        self._num_left -= 1
        return to_device(drawn, logits.device)

    def finish(self, *tensors: Tensor) -> tuple[list[list[int]], list[Tensor]]:
        if self._step.device_sampler is not self:
            return self.drafts, download(*tensors)
        self._step.device_sampler = None
        self._num_left = 0
        self.tokens = [[0] * len(self._allowed) for _ in self.drafts]
        groups = [group for group in self._groups if group.steps]
        masks = {depth: mask for depth, mask in enumerate(self._allowed) if mask is not None}
        fields = [field for group in groups for field in self._summary(group)]
        values = iter(download(*fields, *masks.values(), *tensors))
        summaries = [[next(values).tolist() for _ in range(4)] for _ in groups]
        allowed = {depth: next(values).tolist() for depth in masks}
        for group, summary in zip(groups, summaries, strict=True):
            for index, (row, sampler) in enumerate(zip(group.rows, group.samplers, strict=True)):
                self.tokens[row][: len(group.steps)] = summary[0][index]
                # Whether a draw is taken depends only on what came before it, so dropping the rest biases nothing.
                for depth, draw in enumerate(zip(*(field[index] for field in summary), strict=True)):
                    if sampler.is_full or (depth in allowed and not allowed[depth][row]):
                        break
                    self.drafts[row].append(sampler.add_draw(group.steps[depth][1][index], *draw))
        self._groups = []
        return self.drafts, list(values)

    def _draw(self, group: _Group, logits: Tensor) -> Tensor:
        first = group.samplers[0]
        depth = len(group.steps)
        owners = range(len(group.samplers))
        by_step = [] if first.request.sampling.pipeline.ignores_ids else [tokens.unbind() for tokens, _ in group.steps]
        drafts = [[tokens[owner] for tokens in by_step] for owner in owners]
        probs = group.pipeline.process(owners, drafts, logits, for_draft=True).softmax(-1)
        if first.request.sampling.noise:
            probs = shifted_by_noise(probs, torch.stack([sampler.noise(depth) for sampler in group.samplers]))
        tokens = draw_from(probs, first.request)[:, 0] if first.is_random else probs.argmax(-1)
        group.steps.append((tokens, probs))
        return tokens

    def _summary(self, group: _Group) -> tuple[Tensor, ...]:
        """Return the arguments of `DraftSampler.add_draw`, each as [group, draws, ...]."""
        tokens, probs = (torch.stack(by_step, dim=1) for by_step in zip(*group.steps, strict=True))
        top = probs.topk(min(1 + self._step.num_alternatives, probs.shape[-1]))
        return tokens, probs.gather(-1, tokens[..., None])[..., 0], top.indices, top.values
