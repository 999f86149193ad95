"""A cache that the caller passes stays whole, wherever the call stops and whoever looks at it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from families import served
from helpers import PROMPT, fixed, generate
from transformers import DynamicCache, StoppingCriteria

from spec_plugins import enable
from spec_plugins.hf.compat import CACHE_KEY, holds_keys

pytestmark = pytest.mark.slow

HELD = 5
INTERRUPTS = 60


@torch.no_grad()
def earlier_turn(model):
    cache = DynamicCache(config=model.config)
    model(PROMPT[:, :HELD], **{CACHE_KEY: cache})
    return cache


@pytest.mark.parametrize(
    ("family", "engine"),
    [("llama", {}), ("llama", {"fused": False}), ("llama", {"static": True}), ("lfm2", {})],
    ids=str,
)
def test_ctrl_c_anywhere_leaves_the_earlier_turn_and_no_draft_token(family, engine):
    model = enable(served(family))
    whole = generate(model, False, max_new_tokens=5)[CACHE_KEY]

    def interrupted_at(stop):
        """Raise at the start of that Python call. Return how many there were."""
        cache, calls = earlier_turn(model), 0

        def count(frame, event, argument):
            nonlocal calls
            if (calls := calls + 1) == stop:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), torch.enable_grad():
            sys.settrace(count)
            try:
                generate(model, fixed("recycle", engine=engine), max_new_tokens=4, **{CACHE_KEY: cache})
            finally:
                sys.settrace(None)
        for layer, plain in zip(cache.layers, whole.layers, strict=True):
            if holds_keys(plain):
                length = layer.keys.shape[-2]
                assert length >= HELD
                if family == "llama":  # a recurrent model's pass writes to the cache itself, as in plain decoding
                    torch.testing.assert_close(layer.keys, plain.keys[..., :length, :], atol=1e-3, rtol=0)
        return calls

    # An interrupt as a context's `__exit__` begins skips it, and may leave state on its thread.
    with ThreadPoolExecutor(1) as thread:
        _, total = thread.map(interrupted_at, (0, 0))
        list(thread.map(interrupted_at, (1 + total * step // INTERRUPTS for step in range(INTERRUPTS))))


class Full(StoppingCriteria):
    def __init__(self, cache):
        self.state = {"cache": cache}

    def __call__(self, ids, scores):
        return torch.tensor([self.state["cache"].get_seq_length() >= 14])


@pytest.mark.parametrize(
    "criterion", [Full, lambda cache: lambda ids, scores: torch.tensor([cache.layers[0].keys.shape[-2] >= 14])]
)
def test_a_criterion_that_holds_it_sees_it_as_in_plain_decoding(model, criterion):
    cache = earlier_turn(model)
    with pytest.warns(UserWarning, match="holds the given cache"):
        ours = generate(model, fixed("ngram"), stopping_criteria=[criterion(cache)], **{CACHE_KEY: cache})
    assert ours.sequences.shape[1] == 15


def test_other_criteria_keep_the_drafts(model):
    inputs = {"stopping_criteria": [Full(earlier_turn(model))], CACHE_KEY: earlier_turn(model)}
    assert generate(model, fixed("ngram"), **inputs).speculation.drafted
