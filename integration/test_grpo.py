"""The GRPO example runs, with a LoRA and as a full fine-tune, and its rollouts take the native runner."""

import importlib
import os
import re
import sys
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from helpers import tiny, tokenizer

from spec_plugins.kernels import native

EXAMPLE = Path(__file__).parent.parent / "examples" / "grpo.py"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(native.cpu() is None, reason="the native runner does not run on this machine")
@pytest.mark.parametrize("has_lora", [True, False])
def test_the_example(has_lora, tmp_path, monkeypatch, capsys, request):
    importlib.import_module("trl") if os.environ.get("CI") else pytest.importorskip("trl")
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["grpo.py", "model", "2"])
    tiny().save_pretrained("model")
    letters = tokenizer()
    letters.eos_token = letters.pad_token = "!"
    letters.save_pretrained("model")
    source = EXAMPLE.read_text()
    exec(source if has_lora else re.sub(r" *peft_config=.*\n", "", source), {})
    assert capsys.readouterr().out.count("on the native runner") == 2
