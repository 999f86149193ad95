"""Graphs are captured once, and a call goes on without them or without a workspace where it has to."""

import gc
import warnings
import weakref

import heads
import pytest
import simdevice
import torch
from accelerator import DEVICE, GRAPHS, IS_SIMULATED, Layouts, new, prompts
from families import decoder
from helpers import assert_same, batch_oracle, branching, fixed, generate, tokens

from spec_plugins import enable, stateless
from spec_plugins.kv_cache.slab import KVSlab
from spec_plugins.runner.static import graphs, runner

DYNAMIC = {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("drafter", ["self", "model"])
def test_graphs_run_and_are_reused(drafter, compiles, monkeypatch):
    if IS_SIMULATED:  # no compiler writes code for it; integration/test_static_shapes.py compiles for the CPU
        monkeypatch.setattr(runner, "_compiled", lambda: runner.static_forward)
    model = new()
    assistant = fixed(drafter, engine=GRAPHS | {"compile": compiles})
    assistant |= {"model": new()} if drafter == "model" else {"bits": 4}
    stats = generate(model, assistant, max_new_tokens=7).speculation
    assert stats.paths["target"] == stats.paths["draft"] == "compiled " * compiles + "graph"
    assert not stats.reasons
    monkeypatch.delattr(graphs.Recorder, "capture")
    inputs = prompts(20, seed=1)
    assert_same(generate(model, assistant, **inputs), generate(model, False, **inputs))


def test_a_graph_does_not_copy_keys_for_each_query_head():
    model, inputs = new(num_attention_heads=8), prompts(9, 4) | {"output_logits": True, "max_new_tokens": 9}
    plain = generate(model, False, **inputs)
    generate(model, fixed("ngram", 0, engine=GRAPHS), **inputs)  # the probe's passes are not captured
    with Layouts() as layouts:
        ours = generate(model, fixed(branching(batch_oracle(plain, 9)), 4, engine=GRAPHS), **inputs)
    assert_same(ours, plain)
    keys = [layout[1][0] for layout in layouts.seen]
    assert {heads for _, heads, positions, _ in keys if positions == 512} == {model.config.num_key_value_heads}


def test_a_failed_capture_warns_once_and_frees_its_pool(monkeypatch):
    """Dynamic RoPE reads a value on the host, which here shows only in the capture."""
    monkeypatch.setattr(graphs, "needs_the_host", lambda run: None)
    model, settings, freed = (
        new(**DYNAMIC),
        {"do_sample": True, "top_k": 1, "max_new_tokens": 8},
        simdevice.Recorder.freed,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for inputs in (prompts(9), prompts(9), prompts(5, 3)):
            ours = generate(model, fixed("ngram", engine=GRAPHS), **inputs, **settings)
            assert ours.sequences.tolist() == generate(model, False, **inputs, **settings).sequences.tolist()
            assert ours.speculation.paths["target"] == "static"
            assert "the capture failed" in ours.speculation.reasons["target"]
    assert sum("runs without CUDA graphs" in str(each.message) for each in caught) == 1
    if IS_SIMULATED:
        assert simdevice.Recorder.freed == freed + 1
    else:
        gc.collect()
        torch.cuda.empty_cache()
        pooled = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0)]
        assert all(each["active_size"] for each in pooled)


def test_the_graphs_before_a_failed_one_go_too(monkeypatch):
    capture, replays = graphs.Recorder.capture, []

    def fail_at_the_third(recorder, run):
        if len(replays) == 2:
            raise torch.OutOfMemoryError("no room for the graph")
        replays.append(weakref.ref(replay := capture(recorder, run)))
        return replay

    monkeypatch.setattr(graphs.Recorder, "capture", fail_at_the_third)
    model = new()
    with pytest.warns(UserWarning, match="no room for the graph"):
        assert tokens(model, fixed("ngram", engine=GRAPHS)) == tokens(model)
    assert [each() for each in replays] == [None, None]


@pytest.mark.parametrize("fits", [0, 512])
def test_a_workspace_that_does_not_fit_leaves_the_call_eager(fits, monkeypatch):
    model, inputs = new(), prompts(375, 20) | {"max_new_tokens": 14}
    assistant, allocate = fixed("self", 2), KVSlab.__init__
    generate(model, assistant, **inputs)  # the probe has its own workspaces

    def short_of_memory(workspace, shape):
        if shape.capacity > fits:
            raise torch.OutOfMemoryError if fits else RuntimeError("MPS backend out of memory")
        allocate(workspace, shape)

    monkeypatch.setattr(KVSlab, "__init__", short_of_memory)
    ours = generate(model, assistant, **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.paths["target"] == "eager"
    assert "does not fit" in ours.speculation.reasons["target"]


def test_a_head_whose_workspace_does_not_fit_stops_drafting(tmp_path, monkeypatch):
    def short_of_memory(*_):
        raise torch.OutOfMemoryError

    model, head = enable(heads.target().to(DEVICE)), heads.save(tmp_path, *heads.dflash())
    monkeypatch.setattr(KVSlab, "__init__", short_of_memory)
    with pytest.warns(UserWarning, match="stopped drafting: Its workspace"):
        ours = tokens(model, fixed("model", model=head, engine={"static": False}), max_new_tokens=4)
    assert ours == tokens(model, max_new_tokens=4)


@pytest.mark.parametrize(("engine", "path"), [({}, "eager"), ({"static": True}, "static")])
def test_by_default_a_long_text_keeps_its_sliding_windows(engine, path, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_CAPACITY_WITH_WINDOWS", 512)
    model, inputs = enable(decoder("gemma3").to(DEVICE)), prompts(378, 20) | {"max_new_tokens": 12}
    ours = generate(model, fixed("self", 2, engine=engine), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.paths["target"] == path


def test_static_shapes_are_the_default_and_can_be_turned_off():
    model, hooked = new(), []
    for engine, path in [({}, "static"), ({"static": False}, "eager"), ({"trees": False}, "static")]:
        assert generate(model, fixed("ngram", engine=engine), max_new_tokens=3).speculation.paths["target"] == path
    model = new()
    model.lm_head.register_forward_hook(stateless(lambda *_: hooked.append(1)))
    assert generate(model, fixed("ngram"), max_new_tokens=6).speculation.target_passes == len(hooked)


def test_a_graph_does_not_outlast_a_change_of_an_attribute():
    model, assistant = new(), fixed("ngram", engine={"graphs": True})
    assert generate(model, assistant, max_new_tokens=6).speculation.paths["target"] == "graph"
    model.model.layers[1].self_attn.scaling *= 4
    assert_same(*(generate(model, setting, max_new_tokens=6, output_logits=True) for setting in (assistant, False)))
