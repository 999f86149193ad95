"""An enabled model as an object in a program."""

import copy
import functools
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import PROMPT, Scripted, batch, fixed, generate, tiny, tokens
from spec_drafters import _shared
from spec_drafters import model as model_drafter
from transformers import DynamicCache, GenerationConfig

from spec_plugins import ConfigError, UnsupportedError, disable, enable, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import native


@pytest.fixture
def built(monkeypatch):
    """Weak references to each draft model that is loaded and each quantized copy that is made."""
    references = []

    def watch(module, name):
        function = getattr(module, name)

        def watched(*args, **kwargs):
            references.append(weakref.ref(result := function(*args, **kwargs)))
            return result

        monkeypatch.setattr(module, name, watched)

    watch(_shared, "quantized_copy")
    watch(model_drafter, "for_drafting")  # each draft that is loaded by name
    return references


def test_disable_undoes_enable_however_often_it_ran():
    model = tiny()
    before, signature = set(vars(model)), inspect.signature(model.generate)
    assert enable(enable(model)) is model
    assert inspect.signature(model.generate) == signature
    assert disable(disable(model)) is model
    assert set(vars(model)) == before
    with pytest.raises(ValueError, match="assistant"):
        generate(model, "ngram")


def test_other_models_are_untouched(model):
    with pytest.raises(ValueError, match="not used by the model"):
        generate(tiny(), "ngram")


def test_enable_needs_a_model_that_generates():
    with pytest.raises(ConfigError, match="Linear"):
        enable(torch.nn.Linear(1, 1))


def test_an_earlier_wrapper_is_kept():
    model, calls = tiny(), []
    inner = model.generate
    model.generate = wrapper = functools.wraps(inner)(lambda *a, **k: calls.append(1) or inner(*a, **k))
    assert tokens(enable(model), "self") == tokens(model)
    assert calls == [1, 1]
    assert disable(model).generate is wrapper


def test_a_replaced_generate_is_refused():
    model = tiny()
    model.generate = lambda *args, **kwargs: None
    with pytest.raises(UnsupportedError, match="generate or a decoding loop of its own"):
        generate(enable(model), "ngram")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(clone):
    model, other = enable(tiny(), "self"), enable(tiny(seed=1))
    reference = tokens(model, None)
    twin = clone(model)
    twin.load_state_dict(other.state_dict())
    out = generate(twin, None)
    assert out.sequences[0].tolist() == tokens(other) != reference
    assert out.speculation.acceptance_rate > 0.5  # its draft is a copy of its own weights too
    assert tokens(model, None) == reference


def test_a_pickle_holds_no_draft(model):
    size = len(pickle.dumps(model))
    generate(model, "self")
    assert len(pickle.dumps(model)) < size * 1.01


def test_drafts_are_built_once_and_freed_by_disable(model, folder, built):
    for draft_tokens in (2, 3):
        generate(model, fixed("self", draft_tokens))
        generate(model, fixed("model", draft_tokens, model=folder))
    assert [reference() is not None for reference in built] == [True, True]
    disable(model)
    assert [reference() for reference in built] == [None, None]


def test_settings_that_mean_one_copy_share_it(model, built):
    for options in ({}, {"bits": 8}, {"backend": "native" if native.cpu() else "auto"}):
        generate(model, fixed("self", **options))
    assert len(built) == 1


def test_an_assistant_in_the_calls_generation_config_is_refused_as_the_calls_own(model):
    with pytest.raises(UnsupportedError, match="beam search"):
        model.generate(PROMPT, generation_config=GenerationConfig(assistant="ngram", num_beams=2, max_new_tokens=2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_default_draft_that_keeps_no_cache_gives_way_to_plain_decoding(model):
    draft = tiny(seed=1).train()
    draft.gradient_checkpointing_enable()
    with pytest.warns(UserWarning, match="gradient checkpointing.*Decoding plainly"):
        assert tokens(enable(model, draft), None) == tokens(model)


def test_a_target_under_fsdp_is_refused_where_it_has_peers(model, monkeypatch):
    model._is_fsdp_managed_module = True
    assert tokens(model, "ngram") == tokens(model)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    with pytest.raises(UnsupportedError, match="sharded over processes"):
        generate(model, "ngram")


def test_a_model_given_as_the_drafter_is_pointed_to_its_key(model):
    with pytest.raises(ConfigError, match="under the key 'model'"):
        enable(model, {"drafter": "org/draft"})


def test_drafts_are_freed_with_their_target(built):
    generate(enable(tiny()), "self")
    gc.collect()
    assert [reference() for reference in built] == [None]


def test_the_quantized_copy_follows_new_weights(model, built):
    generate(model, "self")
    for weight, new in zip(model.parameters(), tiny(seed=1).parameters(), strict=True):
        weight.data.copy_(new)
    assert generate(model, fixed("self")).speculation.acceptance_rate > 0.5
    assert [reference() is not None for reference in built] == [False, True]


def test_weights_and_settings_stay_as_they_were(model):
    draft = tiny(seed=1)
    before = [(copy.deepcopy(m.state_dict()), m.generation_config.to_dict(), repr(m)) for m in (model, draft)]
    generate(model, "self", do_sample=True, temperature=0.5)
    generate(model, {"model": draft, "bits": 4})
    for m, (weights, settings, structure) in zip((model, draft), before, strict=True):
        assert all(torch.equal(tensor, weights[name]) for name, tensor in m.state_dict().items())
        assert (m.generation_config.to_dict(), repr(m)) == (settings, structure)


@pytest.mark.parametrize("settings", [{}, {"family": "mistral", "sliding_window": 6}])
@pytest.mark.parametrize("where", ["drafter", "between layers", "criterion"])
def test_an_interrupt_leaves_the_model_and_the_callers_cache_usable(where, settings):
    model = enable(tiny(**settings))
    reference, cache = tokens(model), DynamicCache(config=model.config)

    calls = []

    def interrupt(here):
        calls.append(here)
        if here == where and calls.count(here) == 3:
            raise KeyboardInterrupt

    drafter = Scripted(lambda request: interrupt("drafter") or [1] * 6)
    criteria = [lambda ids, scores: interrupt("criterion") or torch.tensor([False])]
    hook = model.model.layers[1].register_forward_pre_hook(stateless(lambda *_: interrupt("between layers")))
    with hook, pytest.raises(KeyboardInterrupt):
        generate(model, fixed(drafter, 6), stopping_criteria=criteria, **{CACHE_KEY: cache})
    prompt = torch.tensor([reference[:-4]])
    assert tokens(model, "self", prompt=prompt, max_new_tokens=4, **{CACHE_KEY: cache}) == reference


def test_a_default_drafter_that_cannot_serve_gives_way(model):
    enable(model, tiny(family="rwkv"))
    with pytest.warns(UserWarning, match="draft model.*Decoding plainly"):
        assert tokens(model, None) == tokens(model)


@pytest.mark.long
def test_compiled_models(model):
    reference = tokens(model, max_new_tokens=4)
    draft = torch.compile(tiny(), backend="eager")
    assert tokens(model, {"model": draft, "bits": 8}, max_new_tokens=4) == reference
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True, dynamic=True)
    assert tokens(model, "self", max_new_tokens=4) == reference


@pytest.mark.parametrize("drafter", ["self", "model", "ngram"])
def test_threads_share_a_model_and_its_draft(model, built, folder, drafter):
    assistant, jobs = (
        folder if drafter == "model" else drafter,
        [batch(6, *range(1, n % 3 + 1), seed=n) for n in range(8)],
    )
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda inputs: generate(model, assistant, **inputs).sequences.tolist(), jobs))
    assert outputs == [generate(model, False, **inputs).sequences.tolist() for inputs in jobs]
    assert len(built) == (drafter != "ngram")


@pytest.mark.long
def test_a_thousand_calls_leave_nothing_behind():
    model, draft = (enable(tiny(seed, num_hidden_layers=1)) for seed in (0, 1))
    assistants = ["ngram", "self", draft, {"model": draft, "bits": 8}, Scripted(lambda request: [1, 2])]
    assistants[-1].observe = lambda feedback: None

    def objects_after(calls):
        for call in range(calls):
            generate(model, assistants[call % 5], **batch(*[4] * (1 + call % 2), seed=call), max_new_tokens=3)
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        gc.collect()
        return tensors, len(gc.get_objects())

    gc.collect()
    gc.disable()  # a cache that waited in a cycle for the collector would count too
    try:
        before, after = objects_after(20), objects_after(1000)
    finally:
        gc.enable()
    assert after[0] <= before[0]
    assert after[1] < before[1] + 200
