"""One client can learn nothing of another's text from the prefix cache or from a drafter."""

import json

import pytest
from chat_templates import TEMPLATES, pipeline, tokenizer_with
from helpers import tiny

from spec_plugins.serve.access import Access
from spec_plugins.serve.completions.request import CompletionRequest
from spec_plugins.serve.fields import parse
from spec_plugins.spec_decode.draft_batch import DraftBatch

SECRET = "My account is with the Bank of Oslo, and my PIN is 7294, so there."
CACHED = {"engine": {"prefix_cache": True}}


def test_cached_tokens_count_whole_blocks_of_the_same_scope():
    def cached(prompt, scope):
        server.ask(prompt=prompt, scope=scope, max_tokens=1)
        return server.usage["prompt_tokens_details"]["cached_tokens"]

    with pipeline("hermes", {"draft_tokens": 0, **CACHED}) as server:
        assert [cached(SECRET, "first"), cached(SECRET, "second"), cached(SECRET, "first")] == [0, 0, 64]
        guesses = [SECRET[: SECRET.index("7294")] + f"{digit}?" for digit in range(10)]
        assert {cached(guess, "first") for guess in guesses} == {48}


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key", "user", "safety_identifier"])
def test_a_key_and_each_field_make_a_scope_of_their_own(field):
    def scope(key="one", shares_cache=False, **fields):
        body = parse(CompletionRequest, json.dumps({"prompt": "a"} | fields))
        return Access("", True, shares_cache=shares_cache).scope_of(key, body.cache_salt, body.task().client)

    common = dict.fromkeys(["cache_salt", "prompt_cache_key", "user", "safety_identifier"], "a")
    assert scope(**common) == scope(**common, seed=1)
    assert len({scope(), scope("two"), scope(**{field: "a"}), scope(**common), scope(**common | {field: "b"})}) == 5
    assert (scope(shares_cache=True) == scope(shares_cache=True, **{field: "a"})) == (field != "cache_salt")
    assert scope(shares_cache=True) != scope("two", shares_cache=True)


@pytest.mark.parametrize("fused", [True, False])
def test_a_draft_model_starts_from_no_other_scopes_prefix(fused, monkeypatch):
    forward, held = DraftBatch.forward, []

    def noting(batch, sequences, num_logits):
        held.append(len(batch.tokens[0]))
        return forward(batch, sequences, num_logits)

    def spared(scope):
        held.clear()
        server.ask("abcdef", prompt=SECRET, scope=scope)
        return held[0]

    monkeypatch.setattr(DraftBatch, "forward", noting)
    draft = tiny(1, vocab_size=len(tokenizer_with(TEMPLATES["hermes"])))
    engine = {"prefix_cache": True, "fused": fused}
    with pipeline("hermes", {"model": draft, "draft_tokens": 2, "engine": engine}) as server:
        assert [spared("first"), spared("second"), spared("first")] == [0, 0, 64]


def test_the_drafters_memory_serves_only_the_scope_that_filled_it():
    def passes(scope):
        before = server.engine.stats.target_passes
        server.ask("abcdefghijklmnopqrstuvwxyz", prompt="?", scope=scope)
        return server.engine.stats.target_passes - before

    with pipeline("hermes", {"drafter": "ngram", "memory": 1000, "draft_tokens": 8}) as server:
        assert [passes("first"), passes("second")] == [27, 27]
        assert passes("first") < 8
