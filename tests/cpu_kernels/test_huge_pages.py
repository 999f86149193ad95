import pytest
import torch
from helpers import tiny

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import huge_pages

HUGE = 1 << 21


@pytest.fixture
def advised(monkeypatch):
    calls = []
    monkeypatch.setattr(huge_pages, "_madvise", lambda: lambda start, size, advice: calls.append((start, size)))
    return calls


def test_a_large_model_is_advised_once_in_whole_pages_and_again_when_a_weight_moves(advised):
    model = tiny(intermediate_size=65536)
    for _ in range(2):
        huge_pages.collapse_weights(ModelTraits(model))
    assert len(advised) == len(set(advised))
    assert all(start % HUGE == size % HUGE == 0 for start, size in advised)
    assert 0.7 < sum(size for _, size in advised) / model.get_memory_footprint() < 1.3

    advised.clear()
    weight = model.model.layers[0].mlp.up_proj.weight
    held, weight.data = weight.data, weight.data.clone()
    huge_pages.collapse_weights(ModelTraits(model))
    assert held.data_ptr() != weight.data_ptr()
    assert any(start <= weight.data_ptr() + HUGE < start + size for start, size in advised)


def test_a_small_model_and_one_that_hardly_fits_are_left_alone(advised, monkeypatch):
    huge_pages.collapse_weights(ModelTraits(tiny(intermediate_size=8192)))
    model = tiny(intermediate_size=65536)
    monkeypatch.setattr(huge_pages, "available_memory", model.get_memory_footprint)
    huge_pages.collapse_weights(ModelTraits(model))
    assert not advised


def test_it_changes_no_value():
    model = tiny(intermediate_size=65536)
    before = [weight.clone() for weight in model.parameters()]
    huge_pages.collapse_weights(ModelTraits(model))
    assert all(map(torch.equal, before, model.parameters()))
