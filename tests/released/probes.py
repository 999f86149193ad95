"""What `save.py` asks of a release, and the tests ask again of the present code.

Saved answers depend on the prompt and the shapes here, so add to them and do not change them.
"""

import contextlib
import io
import re

import torch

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
