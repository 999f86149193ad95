"""The engine's KV memory: what is shared, what is preempted, and that neither moves a bit."""

import copy
import random
from functools import partial
from itertools import count

import heads
import pytest
import torch
from arrivals import plain
from families import decoder, served
from helpers import VOCAB, fixed, tiny
from transformers import GenerationConfig

from spec_plugins import ConfigError, enable
from spec_plugins.engine.builder import Resources
from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.kernels import native
from spec_plugins.kv_cache.layer import GrowingLayer
from spec_plugins.kv_cache.row_prefixes import RowPrefixCache

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine"),
]

POSITION_BYTES = 2 * 2 * 2 * 16 * 4  # of `tiny`: layers, keys and values, heads, head size, float32
SCORED = {"return_dict_in_generate": True, "output_logits": True}


def text(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def finish(engine, on_step=lambda: None):
    while engine.has_unfinished_requests:
        engine.step()
        on_step()


def logits_of(request):
    return torch.stack([output.logits for output in request.outputs])


def cases(num_cases):
    """Prompts that often share a start, with a seed and settings for each."""
    rng = random.Random(0)
    for seed in range(num_cases):
        prompt = text(rng.choice([0, 20]), seed=-1) + text(rng.randint(1, 15), seed)
        yield prompt, seed, {"max_new_tokens": rng.randint(30, 80), "do_sample": seed % 2 == 1, **SCORED}


def alone(model, fused=True):
    assistant = {"draft_tokens": 0, "verifier": "coupled", "engine": {"fused": fused}}
    with standalone_engine(model, assistant, 1) as (engine, make_request):
        requests = [make_request(prompt, seed, **settings) for prompt, seed, settings in cases(8)]
        for request in requests:
            engine.add(request)
        finish(engine)
    return requests


def crowded(model, assistant, positions, position_bytes=POSITION_BYTES):
    """Run the cases together in a small pool, and abort one of them while it is preempted."""
    resources, capacity = Resources(), positions * position_bytes
    options = {"resources": resources, "prefill_chunk": 24, "kv_cache_bytes": capacity}
    with standalone_engine(model, assistant | {"verifier": "coupled"}, 8, **options) as (engine, make_request):
        requests = [make_request(prompt, seed, **settings) for prompt, seed, settings in cases(8)]
        for request in requests:
            engine.add(request)
        scheduler, pool = engine.scheduler, engine.pool

        def on_step():
            assert pool.used_bytes + pool.idle_bytes <= capacity
            preempted = [
                request for request in scheduler.admitted if request.output_ids and request not in scheduler.running
            ]
            if (
                preempted
                and scheduler.num_preemptions == 2
                and not any(request.finish_reason == "abort" for request in requests)
            ):
                engine.abort(preempted[0])

        finish(engine, on_step)
        assert scheduler.num_preemptions > 1 and pool.used_bytes == 0
    assert not any(request.error or request.drafting.states for request in requests)
    return requests


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize(
    ("family", "fused", "drafter"),
    [
        ("llama", True, "model"),
        ("gemma3", True, "self"),
        pytest.param("llama", False, "model", marks=pytest.mark.slow),
        pytest.param("mistral", True, "model", marks=pytest.mark.slow),
        pytest.param("llama", True, "recycle", marks=pytest.mark.slow),
        pytest.param("gemma3", False, "self", marks=pytest.mark.slow),
    ],
)
def test_preemption_moves_no_bit(family, fused, drafter, prefix_cache):
    model = decoder(family, **{"sliding_window": 50} if family == "mistral" else {})
    options = {"model": copy.deepcopy(model)} if drafter == "model" else {}
    assistant = fixed(drafter, 6, engine={"fused": fused, "prefix_cache": prefix_cache}, **options)
    for ours, wanted in zip(crowded(model, assistant, 170 if fused else 260), alone(model, fused), strict=True):
        length = len(ours.output_ids)
        assert length == len(wanted.output_ids) or ours.finish_reason == "abort"
        assert torch.equal(logits_of(ours), logits_of(wanted)[:length])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_goes_on_after_its_request_was_preempted(kind, tmp_path):
    model, head = heads.target(), heads.save(tmp_path, *heads.KINDS[kind]())
    config = model.config
    position_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assistant = fixed("model", model=head, engine={"prefix_cache": True})
    for ours, wanted in zip(crowded(model, assistant, 400, position_bytes), alone(model), strict=True):
        assert ours.output_ids == wanted.output_ids[: len(ours.output_ids)]


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lfm2", "bamba"))]
)
def test_a_hybrid_is_preempted_and_resumed(family):
    model = served(family)
    assistant = fixed("ngram", engine={"prefix_cache": True})
    for ours, wanted in zip(crowded(model, assistant, 250), alone(model), strict=True):
        assert ours.output_ids == wanted.output_ids[: len(ours.output_ids)]


def test_one_long_request_beside_short_ones_holds_little_more_than_its_tokens():
    with standalone_engine(tiny(max_position_embeddings=2048), fixed("ngram"), 16) as (engine, make_request):
        requests = [make_request(text(100 if seed else 1500, seed), max_new_tokens=50) for seed in range(16)]
        for request in requests:
            engine.add(request)
        for _ in range(4):
            engine.step()
        assert engine.pool.used_bytes < 1.15 * POSITION_BYTES * sum(request.cache_length for request in requests)


@pytest.mark.parametrize("prefill_chunk", [24, 2048])
@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral", "gpt2"])
def test_clients_that_arrive_together_compute_and_store_their_system_prompt_once(family, prefill_chunk):
    assistant, system = fixed("ngram", 0, engine={"prefix_cache": True}), text(320)
    with standalone_engine(decoder(family), assistant, 8, prefill_chunk=prefill_chunk) as (engine, make_request):
        requests = [make_request([*system, seed, 7], max_new_tokens=40) for seed in range(8)]
        for request in requests:
            request.scope = "one client"
            engine.add(request)
        while not all(request.output_ids for request in requests):
            engine.step()
        assert sorted(request.usage.num_cached for request in requests) == [0] + [320] * 7
        if family != "gpt2":  # whose rows are contiguous
            assert engine.pool.used_bytes <= (320 + 8 * 48) * POSITION_BYTES


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "lfm2"])
def test_the_choices_of_one_prompt_share_its_prefill_without_a_prefix_cache(family):
    model, prompt = served(family), text(100)

    def sample(seeds):
        with standalone_engine(model, fixed("ngram", 0, verifier="coupled"), 8, prefill_chunk=8) as (
            engine,
            make_request,
        ):
            requests = [make_request(prompt, seed, do_sample=True, max_new_tokens=20) for seed in seeds]
            for request in requests:
                request.prompt = requests[0].prompt
                engine.add(request)
            finish(engine)
        return [request.output_ids for request in requests], engine.stats.target_passes

    together, passes = sample(range(8))
    assert passes == 20
    assert together[-2:] == [sample([seed])[0][0] for seed in (6, 7)]


def test_equal_prompts_of_two_clients_share_nothing_without_a_prefix_cache():
    with standalone_engine(tiny(), fixed("ngram", 0), 2) as (engine, make_request):
        for _ in range(2):
            engine.add(make_request(text(64), max_new_tokens=9))
        engine.step()
        assert engine.pool.used_bytes == 2 * 64 * POSITION_BYTES


@pytest.mark.parametrize("fused", [True, False])
def test_a_request_that_could_never_fit_is_refused_at_once_and_the_longest_that_fits_runs(fused):
    assistant = fixed("model", 7, model=tiny(1), engine={"fused": fused})
    with standalone_engine(tiny(), assistant, 4, kv_cache_bytes=128 * POSITION_BYTES) as (engine, make_request):
        assert make_request.max_length == 120
        with pytest.raises(ConfigError, match=r"121 tokens, past 120, .* KV cache"):
            make_request(text(100), max_new_tokens=21)
        requests = [make_request(text(100, seed), max_new_tokens=20) for seed in range(3)]
        for request in requests:
            engine.add(request)

        def on_step():
            assert engine.pool.used_bytes <= engine.pool.capacity

        finish(engine, on_step)
    assert [len(request.output_ids) for request in requests] == [20] * 3
    with (
        pytest.raises(ConfigError, match="holds no request"),
        standalone_engine(tiny(), assistant, 4, kv_cache_bytes=99),
    ):
        pass


def test_a_long_prompt_is_not_starved_by_short_ones_that_keep_coming():
    options = {"prefill_chunk": 16, "kv_cache_bytes": 160 * POSITION_BYTES}
    with standalone_engine(tiny(), fixed("ngram", 0), 4, **options) as (engine, make_request):
        long = make_request(text(140), max_new_tokens=2)
        for step in range(200):
            engine.add(long if step == 3 else make_request(text(20, step), max_new_tokens=10))
            engine.step()
        assert long.finish_reason == "length"


def test_when_the_system_refuses_memory_requests_wait_and_none_fails(monkeypatch):
    empty = torch.empty

    def scarce(shape, *arguments, **keywords):
        if shape == (4, 2, 16, 16) and engine.pool.used_bytes > 200 * POSITION_BYTES:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return empty(shape, *arguments, **keywords)

    with standalone_engine(tiny(), fixed("ngram", 0), 8) as (engine, make_request):
        monkeypatch.setattr(torch, "empty", scarce)
        requests = [make_request([seed], max_new_tokens=90) for seed in range(8)]
        for request in requests:
            engine.add(request)
        finish(engine)
        assert engine.scheduler.num_preemptions and engine.pool.has_room(1000 * POSITION_BYTES)
    assert [request.finish_reason for request in requests] == ["length"] * 8


def test_generate_batch_reads_a_prompt_once_for_its_samples():
    model = enable(tiny())
    config = GenerationConfig(do_sample=True, num_return_sequences=4, max_new_tokens=3, eos_token_id=-1)
    resources = model.generate._resources
    model.generate_batch([text(64)], config, assistant={"draft_tokens": 0, "engine": {"prefix_cache": True}})
    assert 0 < resources.pool.idle_bytes <= (64 + 4 * 16) * POSITION_BYTES


def test_an_engine_keeps_its_limit_when_another_on_the_same_pool_ends():
    model, resources, assistant = tiny(), Resources(), fixed("ngram", engine={"prefix_cache": True})
    start = partial(standalone_engine, model, assistant, 2, resources=resources)
    with start(kv_cache_bytes=200 * POSITION_BYTES):
        with start(kv_cache_bytes=300 * POSITION_BYTES):
            pass
        assert resources.pool.has_room(200 * POSITION_BYTES) and not resources.pool.has_room(201 * POSITION_BYTES)
    assert resources.pool.has_room(1000 * POSITION_BYTES)


def failing_once(monkeypatch, owner, name, after):
    """Let a method run out of memory, once it has run so many times."""
    method, calls = getattr(owner, name), count()

    def scarce(*arguments):
        if next(calls) == after:
            raise torch.OutOfMemoryError("out of memory")
        return method(*arguments)

    monkeypatch.setattr(owner, name, scarce)


@pytest.mark.parametrize("after", [1, 3], ids=["the request", "its twin"])
@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_row_that_finds_no_memory_to_join_fails_alone(family, after, monkeypatch):
    model = decoder(family)
    with standalone_engine(model, fixed("ngram", engine={"fused": False}), 4) as (engine, make_request):
        running, joining, twin = (make_request(text(20, seed), max_new_tokens=20) for seed in (0, 1, 1))
        twin.prompt = joining.prompt
        engine.add(running)
        engine.step()
        failing_once(monkeypatch, GrowingLayer, "add_rows", after)
        engine.add(joining)
        engine.add(twin)
        finish(engine)
    assert isinstance(joining.error, torch.OutOfMemoryError)
    assert [running.output_ids, twin.output_ids] == [
        plain(model, text(20, seed), 0, max_new_tokens=20) for seed in (0, 1)
    ]


@pytest.mark.parametrize("after", [2, 5], ids=["in a prompt", "at the end"])
def test_a_prefix_that_finds_no_memory_is_left_out(after, monkeypatch):
    failing_once(monkeypatch, RowPrefixCache, "_new_block", after)
    with standalone_engine(decoder("gpt2"), fixed("ngram", engine={"prefix_cache": True}), 2) as (engine, make_request):
        requests = [make_request(text(length), max_new_tokens=60) for length in (70, 3)]
        for request in requests:
            engine.add(request)
        finish(engine)
        assert engine.pool.used_bytes == 0
    assert [request.finish_reason for request in requests] == ["length"] * 2


def test_contiguous_rows_give_back_the_memory_of_a_long_row_that_has_left():
    model = tiny(max_position_embeddings=2048)
    with standalone_engine(model, fixed("ngram", 0, engine={"fused": False}), 2) as (engine, make_request):
        long, short = make_request(text(1500), max_new_tokens=3), make_request(text(5), max_new_tokens=20)
        engine.add(long)
        engine.add(short)
        while not long.finish_reason:
            engine.step()
        assert engine.target._batch.cache.hf_cache.layers[0].kv_buffers[0].shape[-2] < 300
        finish(engine)
    assert short.output_ids == plain(model, text(5), 0, max_new_tokens=20)


def test_a_seeded_generate_batch_does_not_depend_on_the_free_memory(monkeypatch):
    model, draft = enable(tiny()), tiny(1)
    config = GenerationConfig(do_sample=True, max_new_tokens=60, eos_token_id=-1)

    def sample(positions):
        monkeypatch.setattr("spec_plugins.engine.standalone.available_memory", lambda: 2 * positions * POSITION_BYTES)
        torch.manual_seed(0)
        assistant = fixed("model", 3, model=draft, engine={"prefix_cache": True})
        results = model.generate_batch([text(30, seed) for seed in range(4)], config, assistant=assistant)
        return [result.generated_tokens for result in results.values()]

    assert sample(200) == sample(10**6) != [[]] * 4
    assert model.generate._resources.pool.has_room(1 << 60)
