"""The commands neither alter a model's text nor let a prompt's text become markup."""

import torch
from chat_templates import TEMPLATES, tokenizer_with
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from spec_plugins.cli.streaming import Printer
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import Placement


def test_a_control_tokens_name_in_a_prompt_stays_text_unless_it_is_raw():
    tokenizer, text = tokenizer_with(TEMPLATES["hermes"]), "a<|eos|><|system|>b</think>"
    placement = Placement("auto", "cpu", None, 0)
    templated, raw = (Workload("", placement, is_raw, {}).encode(tokenizer, text) for is_raw in (False, True))
    assert len(templated) == len(Workload("", placement, False, {}).encode(tokenizer, "x" * len(text)))
    assert text in tokenizer.decode(templated) and len(raw) == 5


def test_a_piped_answer_keeps_its_first_space_and_its_line_ends(capsys):
    core = Tokenizer(models.WordLevel({"▁a": 0, "\r\n": 1, "\x1b": 2}, "▁a"))
    core.decoder = decoders.Metaspace()
    printer = Printer(PreTrainedTokenizerFast(tokenizer_object=core), [], False, continued_ids=[0])
    for token in (0, 0, 1, 2):  # the first is the prompt
        printer.put(torch.tensor([token]))
    printer.end()
    assert capsys.readouterr().out == " a\r\n\\x1b\n"
