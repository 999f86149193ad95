"""A draft token costs a mixture the experts that it adds."""

import pytest
from helpers import tiny

from spec_plugins import quantize
from spec_plugins.config import EngineConfig
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.runner import calibration
from spec_plugins.runner.costs import ModelCost
from spec_plugins.runner.expert_costs import Mixture

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine"),
]


def mixture(top_k):
    return tiny(family="mixtral", num_local_experts=32, num_experts_per_tok=top_k, intermediate_size=2048)


def test_more_tokens_read_more_experts_and_never_more_than_there_are():
    shares = [Mixture(32, 8).share_read(tokens) for tokens in (1, 2, 4, 64, 10**6)]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0.25, 1.0)


@pytest.mark.parametrize("form", [lambda model: model, quantize], ids=["floats", "8 bits"])
def test_the_prior_charges_a_block_more_where_a_token_has_few_of_the_experts(form):
    def block_in_steps(top_k):
        cost = ModelCost(ModelTraits(form(mixture(top_k))), EngineConfig(calibrate=False), is_native=True)
        return cost(1, 4, 0) / cost(1, 1, 0)

    assert block_in_steps(32) < 1.15 < 1.4 < block_in_steps(4)


@pytest.mark.parametrize("form", [lambda model: model, quantize], ids=["floats", "8 bits"])
def test_the_calibration_times_the_experts(form, monkeypatch):
    monkeypatch.setattr(calibration, "MIN_BYTES", 0)
    timed = set()
    products = Mixture.products
    monkeypatch.setattr(Mixture, "products", lambda *given: timed.add(given[2]) or products(*given))
    ModelCost(ModelTraits(form(mixture(2))), EngineConfig(), is_native=True)
    assert timed == set(calibration.ROWS)
