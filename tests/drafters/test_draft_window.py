"""A draft model reads only the start and the end of a prompt that would take too long to read whole."""

import pytest
import torch
from helpers import VOCAB, fixed, generate, tiny, tokens
from spec_drafters.model import ModelDrafter

from spec_plugins import enable
from spec_plugins.spec_decode.draft_runner import BaseRunner


@pytest.mark.parametrize(
    ("length", "whole_prompt", "num_read"), [(500, False, 500), (900, False, 256), (900, True, 900)]
)
def test_the_draft_reads_a_window_of_a_long_prompt(length, whole_prompt, num_read, monkeypatch):
    target, draft = (tiny(seed, max_position_embeddings=1024) for seed in (0, 1))
    prompt = torch.randint(1, VOCAB, (1, length), generator=torch.Generator().manual_seed(0))
    read, next_logits = [], BaseRunner.next_logits
    monkeypatch.setattr(BaseRunner, "next_logits", lambda *call: read.append(call[1][0]) or next_logits(*call))

    assistant = fixed(ModelDrafter(draft, whole_prompt=whole_prompt), 2)
    ours = generate(enable(target), assistant, prompt, max_new_tokens=8).sequences[0].tolist()

    assert ours == tokens(target, prompt=prompt, max_new_tokens=8)
    assert read[0] == ours[:64] + ours[length - num_read + 64 : length + 1]
    assert all(sequence[: len(read[0])] == read[0] for sequence in read)
