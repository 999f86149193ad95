import random

import pytest
import torch
from helpers import VOCAB, batch, fixed, generate, tiny, tokenizer, tokens
from spec_drafters.prediction import _Follower

from spec_plugins import ConfigError, enable
from spec_plugins.engine.standalone import standalone_engine


def misses(prediction, answer):
    """Return the answer's indices whose token is not the one that is proposed."""
    follower, found = _Follower(prediction), []
    for index in range(len(answer)):
        follower.find([0, *answer[:index], 99, 98], 1, final=index + 1)  # a draft's tokens must leave no trace
        place, _ = follower.find([0, *answer[:index]], 1, final=index + 1)
        found += [index] * (prediction[place : place + 1] != [answer[index]])
    return found


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_its_place_after_an_insertion_a_deletion_and_a_change_in_a_repetitive_text(seed):
    rng = random.Random(seed)
    lines = [[1, 2, 3, 100 + number, 4, 5, rng.randrange(6, 9), 9] for number in range(60)]
    edited = [
        [70, 71],
        *lines[:10],
        [1, 2, 3, 72, 73, 9],
        *lines[10:25],
        *lines[31:50],
        [1, 2, 3, 74, 4, 5, 6, 9],
        *lines[51:],
    ]
    prediction, answer = ([token for line in each for token in line] for each in (lines, edited))
    wrong = misses(prediction, answer)
    new = [index for index, token in enumerate(answer) if 70 <= token < 80]
    assert set(new) <= set(wrong) and len(wrong) <= len(new) + 7
    assert not misses(prediction, prediction)


def test_text_ids_and_tensors_draft_alike_and_rebuild_nothing(model, large):
    words = tokenizer()
    answer = tokens(model, suppress_tokens=[0, 47], max_new_tokens=40)[9:]
    settings = {"suppress_tokens": [0, 47], "max_new_tokens": 40, "tokenizer": words}
    store = model.generate._resources.drafter_cache
    for form in (words.decode(answer), answer, torch.tensor(answer), torch.tensor([answer]), [answer]):
        ours = generate(model, {"prediction": form}, **settings)
        assert ours.sequences[0, 9:].tolist() == answer
        assert ours.speculation.by_drafter["prediction"].accepted > 25
    assert not store._items
    assert (
        "model" in generate(model, {"prediction": answer, "model": tiny(1), "draft_tokens": 2}).speculation.by_drafter
    )


def test_each_row_has_its_own(model):
    inputs = batch(9, 4, 6)
    answers = generate(model, False, **inputs).sequences[:, 9:]
    ours = generate(model, fixed("prediction", 7, prediction=[answers[0], None, answers[2].tolist()]), **inputs)
    assert torch.equal(ours.sequences[:, 9:], answers)
    assert ours.speculation.row_passes == [4, 24, 4]


def test_a_request_brings_its_own_and_counts_its_drafts():
    answer = tokens(enable(tiny()), prompt=torch.tensor([[5]]))[1:]
    with standalone_engine(tiny(), fixed("prediction", 4), 1) as (engine, make_request):
        requests = [make_request([5], max_new_tokens=6) for _ in range(3)]
        for request, prediction in zip(requests, (answer, [*answer[:3], VOCAB - 1, 0], []), strict=True):
            request.prediction = prediction
            engine.add(request)
        while engine.has_unfinished_requests:
            engine.step()
    right, wrong, none = (request.usage.by_drafter["prediction"] for request in requests)
    assert (right.drafted, right.accepted, wrong.accepted, none.drafted) == (4, 4, 2, 0) and wrong.drafted > 3


@pytest.mark.parametrize(
    ("prediction", "cause"),
    [
        (3, "must be text"),
        ([1.5], "must be text"),
        (["a", "b"], "has 2 rows"),
        ("a", "needs the target's tokenizer"),
        ("a" * 1_000_001, "up to 1,000,000"),
    ],
    ids=range(5),
)
def test_refusals(model, prediction, cause):
    with pytest.raises(ConfigError, match=cause):
        generate(model, {"prediction": prediction})
