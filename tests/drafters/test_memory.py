"""What `ngram` remembers of earlier calls."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import PROMPT, batch, fixed, generate, passes, tokens
from spec_drafters import _memory

from spec_plugins import disable, enable

OTHER = {"prompt": PROMPT.flip(1)}


@pytest.mark.parametrize("inputs", [{}, batch(5, 9)], ids=["alone", "batch"])
def test_memory_is_opt_in_and_goes_with_disable(model, inputs):
    cold = passes(model, inputs=inputs)
    assert passes(model, inputs=inputs) == passes(model, memory=500, inputs=inputs) == cold > 15
    assert passes(model, memory=500, inputs=inputs) == 4
    assert passes(enable(disable(model)), memory=500, inputs=inputs) == cold


def test_auto_takes_both_options(model, large):
    assert generate(model, {"documents": [tokens(model)]}).speculation.tokens_per_pass > 4
    assert [generate(model, {"memory": 500}).speculation.tokens_per_pass > 4 for _ in range(2)] == [False, True]


def remember(memory, text):
    memory.open().texts[0] = text, None
    memory.open()


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_memory_keeps_to_its_size_and_holds_the_latest(size):
    memory = _memory.Memory(size)
    for start in range(0, 3000, 100):
        remember(memory, list(range(start, start + 10 + start % 70)))
        assert sum(token != _memory.BREAK for half in memory._halves for token in half.tokens) <= size
    assert memory.lookup([0, 1], 2) == []
    assert size < 100 or max(memory.lookup([2900, 2901], 2)) == (2, [2902, 2903])


def test_a_chats_earlier_turns_are_held_once():
    memory = _memory.Memory(10_000)
    for turn in range(1, 11):
        remember(memory, list(range(100 * turn)))
    assert len(memory._halves[0].tokens) < 1400
    assert max(memory.lookup([498, 499], 2)) == (2, [500, 501])


def test_a_draft_does_not_run_from_one_text_into_the_next():
    memory = _memory.Memory(100)
    remember(memory, [1, 2, 3])
    remember(memory, [4, 5])
    assert memory.lookup([1], 9) == [(1, [2, 3])]


class Interrupter:
    """A streamer that runs `action` in the middle of a call, at its `step`th piece. The first piece is the prompt."""

    def __init__(self, step, action):
        self.left, self.action = step, action

    def put(self, value):
        self.left -= 1
        if not self.left:
            self.action()

    def end(self):
        assert self.left <= 0


def speak(model, **inputs):
    generate(model, fixed("ngram", 8, memory=500), **inputs)


@pytest.mark.parametrize("step", [1, 10])
def test_a_call_and_one_nested_in_its_streamer_are_both_remembered(model, step):
    speak(model, streamer=Interrupter(step, lambda: speak(model, **OTHER)))
    assert passes(model, memory=500) == passes(model, memory=500, inputs=OTHER) == 4


def test_calls_that_cross_in_two_threads_are_both_remembered(model):
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def pause(reached, resume):
        reached.set()
        assert resume.wait(60)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(speak, model, streamer=Interrupter(10, lambda: pause(first_began, second_began)))
        assert first_began.wait(60)
        second = pool.submit(speak, model, streamer=Interrupter(10, lambda: pause(second_began, first_ended)), **OTHER)
        first.result()
        assert passes(model, memory=500) == 4
        first_ended.set()
        second.result()
    assert passes(model, memory=500, inputs=OTHER) == 4


@pytest.mark.parametrize("stride", [1, 7, 50])
def test_a_text_that_grows_while_other_calls_open_reads_as_one(stride):
    memory, text = _memory.Memory(100_000), []
    texts = memory.open().texts
    memory.open()
    texts[0] = text, None
    while len(text) < 200:
        text += range(len(text), len(text) + stride)
        memory.open()
    for size in range(1, len(text)):
        assert memory.lookup(text[:size], 1) == [(min(size, 32), [size])]


def test_a_call_tells_the_memory_that_it_has_ended(model, monkeypatch):
    calls, open_call = [], _memory.Memory.open
    monkeypatch.setattr(_memory.Memory, "open", lambda self: calls.append(open_call(self)) or calls[-1])
    passes(model, memory=500)
    assert [call.finished for call in calls] == [True]


def test_a_finished_calls_text_is_indexed_and_then_freed():
    class Text(list):
        """Unlike a list, it can be weakly referenced."""

    memory = _memory.Memory(100)
    call = memory.open()
    memory.open()
    call.texts[0], call.finished = (Text([1, 2, 3]), None), True
    text = weakref.ref(call.texts[0][0])
    del call
    memory.open()
    assert memory.lookup([1], 9) == [(1, [2, 3])]
    assert text() is None


def test_an_interrupt_while_indexing_leaves_the_memory_usable(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    memory = _memory.Memory(100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_memory.SuffixIndex, "_split", interrupt)
        remember(memory, [1, 2, 1, 3])
    memory.open()
    assert memory._halves[0].tokens == [1, 2, 1, 3, _memory.BREAK]
