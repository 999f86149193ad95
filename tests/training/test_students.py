"""What a student trains on is what the target had, and what it saves drafts as it did in training."""

from pathlib import Path

import heads
import pytest
import torch
from helpers import VOCAB, fixed, save_with_tokenizer, tiny, tokenizer

from spec_plugins import enable
from spec_plugins.training.adapter import AdapterStudent
from spec_plugins.training.eagle3 import Eagle3Student
from spec_plugins.training.examples import TOP_K, Example, answer, distillation_loss
from spec_plugins.training.trainer import epoch

CPU = torch.device("cpu")
IDS = torch.tensor([[5, 9, 14, 5, 9, 30], [0, 0, 0, 7, 21, 3], [0, 0, 0, 0, 0, 8]])


def answers(model, layers=(), **settings):
    return answer(model, {"input_ids": IDS, "attention_mask": IDS.sign(), "max_new_tokens": 9} | settings, layers)


@pytest.mark.parametrize("kernels", ["native", "eager"])
@torch.no_grad()
def test_an_example_has_the_targets_answer_logits_and_hidden_states(kernels):
    model = enable(heads.target())
    if kernels == "eager":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    plain = model.generate(IDS, attention_mask=IDS.sign(), max_new_tokens=9)
    eos = int(plain[1, -4])  # so that the rows end apart
    found = answers(model, [1, 3], eos_token_id=eos, pad_token_id=0)
    assert len({len(each.top_ids) for each in found}) > 1
    for row, mask, example in zip(plain.tolist(), IDS.sign(), found, strict=True):
        prompt, rest = row[6 - int(mask.sum()) : 6], row[6:]
        rest = rest[: rest.index(eos) + 1] if eos in rest else rest
        assert example.tokens.tolist() == prompt + rest[:-2]
        top = model(example.tokens[None]).logits[0, len(prompt) :].topk(TOP_K)
        torch.testing.assert_close(example.top_logits, top.values, atol=1e-3, rtol=0)
        assert example.top_ids[:, 0].tolist() == rest[1:-1]
        expected = heads.taps(model, example.tokens.tolist(), [1, 3])[0]
        torch.testing.assert_close(example.taps.float(), expected, atol=1e-3, rtol=0.01)


def test_the_loss_is_the_cross_entropy_over_the_tokens_that_the_drafter_has():
    logits, ids = torch.tensor([[0.5, 0.25, 0.25]]).log(), torch.tensor([[1, -1, 0]])
    loss = distillation_loss(logits, ids, torch.tensor([[3.0, 2.0, 1.0]]).log() / 2, temperature=0.5)
    assert float(loss) == pytest.approx(float(-(logits[0, 1] / 2 + logits[0, 0] / 6)))


@pytest.mark.parametrize("reduced", [False, True])
@torch.no_grad()
def test_a_saved_head_drafts_from_the_logits_that_it_had_in_training(tmp_path, monkeypatch, reduced):
    monkeypatch.setattr("spec_plugins.training.eagle3.MAX_VOCAB", 40 if reduced else VOCAB)
    model = enable(heads.target())
    student, paths = Eagle3Student(model, 3, CPU), [tmp_path / f"{row}" for row in range(len(IDS))]
    others = answers(model, student.target_layers)
    for example, path in zip(others, paths, strict=True):
        example.save(path)
    torch.manual_seed(0)
    student.prepare(paths)
    student.save(tmp_path)
    assert ("d2t" in heads.read(tmp_path)[1]) == reduced

    def oracle(context, drafted):
        """The draft is the second of its example, which is packed between a shorter and a longer one."""
        tokens, count = context + drafted, len(drafted) + 2
        taps = torch.nn.functional.pad(heads.taps(model, context, student.target_layers)[0], (0, 0, 0, len(drafted)))
        example = Example(torch.tensor(tokens), torch.zeros(count), None, taps, None)
        short = others[0]._replace(top_ids=others[0].top_ids[-1:])
        logits = list(student.network([short, example, others[1]], 1 + len(drafted)))[-1][1 + (not drafted)]
        return logits[student.draft_ids].where(student.draft_ids >= 0, -torch.inf)

    heads.assert_logits_match(model, fixed("model", 3, model=tmp_path), oracle)


@torch.no_grad()
def test_an_adapters_loss_is_that_of_each_example_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("spec_plugins.training.adapter.has_bfloat16_units", lambda device: False)
    model, draft = enable(tiny()), tiny(1)
    student = AdapterStudent(save_with_tokenizer(draft, tmp_path), model, tokenizer(), CPU)
    found = answers(model)
    logits = torch.cat([draft(each.tokens[None]).logits[0, -len(each.top_ids) :] for each in found])
    labels = (torch.cat([getattr(each, name) for each in found]) for name in ("top_ids", "top_logits"))
    torch.testing.assert_close(student(found, 1.0), distillation_loss(logits, *labels, 1.0))


@pytest.mark.parametrize("seed", range(3))
def test_an_epoch_has_each_example_once_in_batches_that_fit(seed):
    lengths = {Path(str(index)): 5 + index * 37 % 130 for index in range(60)}
    batches = epoch(lengths, 120, seed)
    assert sorted(path for batch in batches for path in batch) == sorted(lengths)
    assert all(len(batch) == 1 or len(batch) * max(map(lengths.get, batch)) <= 120 for batch in batches)
    assert len(batches) < 50
    assert batches == epoch(lengths, 120, seed) != epoch(lengths, 120, seed + 1)
