"""Each row of the table in docs/models.md is what a tiny model of that family does."""

from pathlib import Path

import pytest
import torch
from helpers import batch, fixed
from native_families import MULTIMODAL, NAMES, build, with_images, with_lora

from spec_plugins import enable, quantize, record
from spec_plugins.kernels import native

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
COLUMNS = ["trees", "rows apart", "prefix cache", "hidden states", "quantize", "LoRA", "images"]

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine"),
]


def native_call(model, inputs, **engine):
    """Return the call's figures, or None unless it ran natively."""
    inputs = {"max_new_tokens": 2} | inputs
    with record() as runs:
        model.generate(inputs.pop("prompt"), assistant=fixed("ngram", engine=engine), **inputs)
    return runs[0] if runs[0].paths["target"] == "native" else None


def row(name):
    model = enable(build(name))
    inputs = batch(30, 30)
    first, second = (native_call(model, inputs, prefix_cache=True) for _ in range(2))
    rounded = quantize(build(name))
    cells = [
        first.paths["shape"] == "tree",
        first.paths["rows"] == "apart",
        second.cached_tokens,
        native_call(model, inputs | {"output_hidden_states": True, "return_dict_in_generate": True}),
        native_call(enable(rounded), inputs) and not any(map(is_float_expert, rounded.named_parameters())),
        name in MULTIMODAL and native_call(model, with_images(model, 12)),
    ]
    cells.insert(-1, native_call(enable(with_lora(model, 4)), inputs))
    return f"| {name} | `{model.config.model_type}` | {' | '.join('yes' if cell else '' for cell in cells)} |"


def is_float_expert(parameter):
    name, weight = parameter
    return "experts" in name and weight.dim() == 3


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_row(name):
    assert row(name) in PAGE.read_text(), f"Put this in docs/models.md:\n\n{row(name)}"


def test_the_table_has_no_other_row():
    header, _, *rows = (line for line in PAGE.read_text().split("\n\n")[2].splitlines())
    assert header == f"| family | model type | {' | '.join(COLUMNS)} |"
    assert [line.split(" | ")[0].removeprefix("| ") for line in rows] == NAMES
