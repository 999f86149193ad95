"""What `save.py` asks of a release, and the tests ask again of the present code.

Saved answers depend on the prompt and the shapes here, so add to them and do not change them.
"""

import contextlib
import io
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import spec_plugins
from spec_plugins.cli import main

PROMPT = torch.tensor([[5, 9, 14, 5, 9, 30, 7, 5, 9]])


def generate(model, new_tokens, **settings):
    mask = torch.ones_like(PROMPT)
    return model.generate(
        PROMPT, attention_mask=mask, max_new_tokens=new_tokens, return_dict_in_generate=True, **settings
    )


def greedy_tokens(model, **settings):
    return generate(model, 12, **settings).sequences[0, PROMPT.shape[1] :].tolist()


@torch.no_grad()
def last_logits(model):
    return model(PROMPT).logits[0, -1].tolist()


def drafters(model, **settings):
    return sorted(generate(model, 12, **settings).speculation.by_drafter)


def report_figures(results):
    """Collect the speedups, rates and percentages that `bench --from` prints. It writes a page beside `results`."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["bench", "--from", str(results)]) == 0
    return sorted(set(re.findall(r"\d+\.\d+x?|\d+%", printed.getvalue())))


def large_model(bits):
    """Build a model with just over the 64 MB of weights from which one is calibrated. `bits` is None or 8."""
    shape = {"vocab_size": 48, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    config = AutoConfig.for_model("llama", num_hidden_layers=4 if bits else 1, eos_token_id=None, **shape)
    with torch.device("meta"):  # skip the random initialization, which takes seconds
        model = AutoModelForCausalLM.from_config(config)
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.data.fill_(0.01)
    return spec_plugins.enable(spec_plugins.quantize(model.eval(), bits) if bits else model.eval())


class _CostReader(spec_plugins.Drafter, spec_plugins.DraftState):
    def start(self, call):
        self.wide_pass = call.cost(call.target, tokens=32)
        return self

    def propose(self, request):
        return []


def wide_pass_cost(model, **engine):
    """Ask, as a drafter does, what a pass over 32 tokens costs. This calibrates a large model."""
    reader = _CostReader()
    generate(model, 2, assistant={"drafter": reader, "engine": engine})
    return reader.wide_pass
