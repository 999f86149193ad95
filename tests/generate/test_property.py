"""Seeded random calls on the CPU, compared with plain `generate`."""

import os

import pytest
from differential import WIDE_EVERY, check_case

from spec_plugins.kernels import native

CASES = int(os.environ.get("SPEC_PLUGINS_CASES", "80"))


def case(seed):
    marks = [pytest.mark.slow] if seed >= 12 and "SPEC_PLUGINS_CASES" not in os.environ else []
    return pytest.param(seed, id=f"{seed}-wide" if seed % WIDE_EVERY == 0 else str(seed), marks=marks)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", list(map(case, range(CASES))))
def test_equals_plain_generate(seed, large):
    stats, engine, had_a_copy = check_case(seed)
    if seed % WIDE_EVERY == 0 and native.cpu() and not engine["static"]:
        assert stats.paths["target"] == ("native" if engine["fused"] else "eager")
        if had_a_copy and engine["fused"]:
            assert stats.paths["draft"] == "fused"
