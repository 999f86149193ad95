"""Static shapes, verification on the device, and graphs, for which a tape stands in."""

import gc
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import ATTENTION, SWITCHING, decoder, seq2seq, served
from helpers import VOCAB, Scripted, assert_same, batch, batch_oracle, fixed, generate, tiny, tokens
from replay import Tape
from spec_verifiers.greedy import GreedyVerifier
from spec_verifiers.rejection import RejectionVerifier
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from spec_plugins import Block, disable, enable, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.runner.static import buckets, graphs, workspaces
from spec_plugins.runner.static.grouped_attention import GroupedAttention

pytestmark = pytest.mark.slow

STATIC, GRAPHS = {"static": True}, {"graphs": True}


@pytest.fixture
def tape(monkeypatch):
    monkeypatch.setattr(graphs, "Recorder", Tape)
    monkeypatch.setattr(Tape, "captured", 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lengths", [(9,), (11, 3, 6)])
@pytest.mark.parametrize("family", [*ATTENTION, *SWITCHING])
def test_every_family_equals_plain_decoding(family, lengths):
    inputs = batch(*lengths) | {"output_logits": True, "output_scores": True}
    plain = generate(enable(decoder(family)), False, **inputs)
    for drafter in (batch_oracle(plain, max(lengths)), "self"):
        ours = generate(enable(decoder(family)), fixed(drafter, 3, engine=STATIC), **inputs)
        assert_same(ours, plain)
        assert ours.speculation.accepted > 3
        assert ours.speculation.paths["target"] == ("eager" if family == "bloom" else "static")


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_graphs_are_captured_once_and_serve_other_prompts(family, tape):
    model = enable(decoder(family))
    assistant = fixed("model", 2, model=decoder(family), engine=GRAPHS)
    captured = []
    for inputs in (batch(9, 4), batch(3, 30, seed=1), batch(9, 4)):
        ours = generate(model, assistant, **inputs, output_logits=True)
        assert_same(ours, generate(model, False, **inputs, output_logits=True))
        paths = {"target": "graph", "draft": "graph", "verify": "device", "shape": "tree", "rows": "apart"}
        assert ours.speculation.paths == paths
        assert not ours.speculation.reasons
        captured.append(Tape.captured)
    assert 2 < captured[0] == captured[2] <= 6


@pytest.mark.parametrize("drafter", ["self", "model"])
def test_a_call_that_outgrows_its_workspace(drafter):
    model, inputs = enable(tiny()), batch(370, 20) | {"max_new_tokens": 30}
    assistant = fixed(drafter, engine=STATIC) | ({"model": tiny()} if drafter == "model" else {})
    assert_same(generate(model, assistant, **inputs), generate(model, False, **inputs))
    assert {buckets.capacity_for(length + 130) for length in (370, 400)} == {512, 1024}


def test_the_longest_draft_and_the_last_position():
    model = enable(tiny(family="gpt2", max_position_embeddings=160))
    ours = generate(model, fixed("self", 128, engine=STATIC), max_new_tokens=152)
    assert_same(ours, generate(model, False, max_new_tokens=152))


def test_a_draft_with_a_short_context_and_vocabulary(model):
    draft = tiny(family="gpt2", max_position_embeddings=8, vocab_size=20)
    assert tokens(model, fixed("model", model=draft, engine=STATIC)) == tokens(model)
    assert generate(model, fixed("model", model=served("lfm2"), engine=STATIC)).speculation.paths["draft"] == "eager"


def test_a_returned_cache_outlives_the_workspace(model):
    assistant = fixed("self", engine=STATIC)
    ours, plain = generate(model, assistant), generate(model, False)
    generate(model, assistant, **batch(20))
    assert_same(ours, plain)
    turns = [
        generate(model, each, prompt=torch.cat([out.sequences, out.sequences[:, :3]], 1), **{CACHE_KEY: out[CACHE_KEY]})
        for each, out in ((assistant, ours), (False, plain))
    ]
    assert_same(*turns)


class Picky(GreedyVerifier):
    def choose(self, position):
        return super().choose(position)


@pytest.mark.parametrize(
    ("keys", "settings", "part", "path", "reason"),
    [
        ({"engine": {"fused": False}}, {}, "target", "eager", "engine.fused is off"),
        ({"engine": STATIC}, {}, "draft", "static", "engine.graphs is off"),
        ({}, {}, "target", "static", "no CUDA graphs"),
        ({}, {"logits_processor": [lambda ids, scores: scores]}, "verify", "host", "function may keep state"),
        ({"verifier": Picky()}, {}, "verify", "host", "Picky has no choose_block"),
    ],
)
def test_the_stats_say_which_path_ran_and_why(model, keys, settings, part, path, reason):
    out = generate(model, fixed("self", engine=GRAPHS) | keys, **settings)
    assert out.sequences[0].tolist() == tokens(model)
    assert out.speculation.paths[part] == path
    assert reason in out.speculation.reasons[part]


@pytest.mark.filterwarnings("ignore:.*runs without CUDA graphs")
def test_what_cannot_be_captured_runs_without_a_graph(tape):
    hooked, calls = tiny(), []
    hooked.model.layers[0].register_forward_hook(stateless(lambda *_: calls.append(1)))
    cases = [(decoder("dynamic"), "needs the host"), (decoder("mixtral"), "needs the host")]
    for model, reason in [*cases, (seq2seq("t5"), "an encoder"), (hooked, "forward hooks")]:
        plain = tokens(enable(model), max_new_tokens=8)
        calls.clear()
        with torch.inference_mode():
            out = generate(model, fixed("ngram", engine=GRAPHS), max_new_tokens=8)
        assert out.sequences[0].tolist() == plain
        assert reason in out.speculation.reasons["target"]
    assert (len(calls), Tape.captured) == (out.speculation.target_passes, 0)


def test_graphs_follow_a_model_that_changes_and_die_with_disable(model, tape):
    assistant = fixed("ngram", 0, engine=GRAPHS)
    before = tokens(model, assistant)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert before != tokens(model, assistant) == tokens(model)
    with torch.inference_mode():
        assert tokens(model, assistant, **batch(5, 5)) == tokens(model, **batch(5, 5))
    assert tokens(model, assistant, **batch(5, 5)) == tokens(model, **batch(5, 5))
    held = [weakref.ref(each) for each in gc.get_objects() if type(each) is workspaces.Workspace]
    disable(model)
    gc.collect()
    assert held and not any(each() for each in held)


@pytest.mark.parametrize(("engine", "count"), [(STATIC, 0), (GRAPHS, workspaces.MAX_IDLE)])
def test_only_a_few_workspaces_are_kept_and_only_for_their_graphs(model, tape, engine, count):
    for rows in range(1, 7):
        generate(model, fixed("ngram", 0, engine=engine), **batch(*[5] * rows), max_new_tokens=3)
    gc.collect()
    assert sum(type(each) is workspaces.Workspace for each in gc.get_objects()) == count


def test_threads_never_share_a_workspace(model):
    barrier = threading.Barrier(3, timeout=30)

    def run(seed):
        def propose(request):
            barrier.wait()  # so every round of the three calls overlaps
            return []

        return tokens(model, fixed(Scripted(propose), engine=STATIC), **batch(9, seed=seed))

    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(run, range(3))) == [tokens(model, **batch(9, seed=seed)) for seed in range(3)]


def test_a_nan_does_not_reach_the_next_call(model, tape):
    assistant, reference = fixed("ngram", 0, engine=GRAPHS), tokens(model)
    unused = next(token for token in range(VOCAB) if token not in reference)
    tokens(model, assistant)
    model.model.embed_tokens.weight.data[unused] = torch.nan
    assert generate(model, assistant, torch.full((1, 60), unused)).speculation.paths["target"] == "graph"
    assert tokens(model, assistant) == reference


def test_scores_that_allow_nothing_matter_only_where_they_are_reached(model):
    @stateless
    def dead_end(ids, scores):
        return scores.masked_fill(ids[:, -1:] == 7, -torch.inf)

    assistant = fixed(Scripted(lambda request: [7, 7]), engine=STATIC)
    settings = {"do_sample": True, "logits_processor": [dead_end]}
    assert 7 not in tokens(model, assistant, **settings, suppress_tokens=[7])[9:]
    with pytest.raises(RuntimeError, match="no token to sample"):
        generate(model, assistant, **settings, suppress_tokens=[token for token in range(VOCAB) if token != 7])


def test_a_draw_of_zero_keeps_no_forbidden_token(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    scores = torch.tensor([0.0, -torch.inf, 0.0]).expand(1, 3, 3)
    same = scores[0, 0].softmax(-1)
    block = Block(
        target_scores=scores, sampling=True, draft_tokens=torch.tensor([[2, 1, -1]]), drawn_from=[[same, None]]
    )
    first, *rest = RejectionVerifier().choose_block(block)[0].tolist()
    assert first == 2 and set(rest) <= {0, 2}


def test_a_block_has_a_row_for_each_row_of_the_batch_to_the_end(model):
    class Counting(GreedyVerifier):
        def choose_block(self, block):
            rows.append([len(draft) for draft in block.drawn_from])
            return super().choose_block(block)

    rows, inputs = [], batch(9, 4, 6)
    plain = generate(model, False, **inputs)
    drafter = batch_oracle(plain, 9, lambda row, index: row == 1)
    assert_same(generate(model, fixed(drafter, 7, verifier=Counting(), engine=STATIC), **inputs), plain)
    assert set(map(len, rows)) == {3}
    assert rows[6] == [0, 7, 0]


@pytest.mark.parametrize("mask", [None, (2, 1, 3, 7), (1, 1, 1, 7), (2, 6, 3, 7), (1, 6, 1, 7), (3, 7)], ids=str)
def test_grouped_attention_takes_any_mask(mask):
    """Values of another size than the keys make transformers repeat them even with no mask."""
    torch.manual_seed(0)
    tensors = torch.randn(2, 6, 3, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 4), mask and torch.randn(mask)
    layer = types.SimpleNamespace(num_key_value_groups=3)
    with GroupedAttention():
        ours = sdpa_attention_forward(layer, *tensors, scaling=0.7)[0]
    torch.testing.assert_close(ours, sdpa_attention_forward(layer, *tensors, scaling=0.7)[0])
