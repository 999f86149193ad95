"""The parts that a tiny model cannot be made to reach through HTTP."""

import queue
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import Scripted, fixed, tiny, tokenizer
from serving import byte_tokenizer

from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.errors import ConfigError
from spec_plugins.serve.choice import Choice
from spec_plugins.serve.protocol import ApiError
from spec_plugins.serve.tool_calls import ForcedCall, FreeCalls, PlainText, response_template
from spec_plugins.serve.worker import EngineWorker

CALL = '<tool_call>\n{"name": "sun", "arguments": {"day": "mön"}}\n</tool_call>'
FUNCTION = {"name": "sun", "arguments": '{"day": "mön"}'}


def parsed(parser, text, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    parts = [parser.feed(piece, is_last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = [call["function"] for each in parts for call in each.tool_calls]
    return "".join(each.content for each in parts), "".join(each.reasoning for each in parts), calls


@pytest.mark.parametrize("size", [1, 7, 999])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_tool_calls_are_found_however_the_text_is_cut(family, size):
    if (template := response_template(byte_tokenizer(), SimpleNamespace(model_type=family))) is None:
        pytest.skip("needs a later transformers")

    def parse(text):
        content, reasoning, calls = parsed(FreeCalls(template, "a:", []), text, size)
        return content.strip(), reasoning, calls

    assert parse(f"Let me see. {CALL}\n{CALL}") == ("Let me see.", "", [FUNCTION] * 2)
    assert parse("a < b <tool") == ("a < b <tool", "", [])
    for broken in (CALL[:30], CALL.replace("}}", "}"), CALL.replace("name", "nom"), "<tool_call>3</tool_call> so"):
        assert parse(f"Hm:{broken}") == (f"Hm:{broken}", "", [])
    if family == "qwen3":
        assert parse(f"<think>why</think>{CALL}") == ("", "why", [FUNCTION])


def test_a_forced_call_that_is_cut_short_stays_text():
    assert parsed(ForcedCall(), '{"name": "su', 3) == ('{"name": "su', "", [])
    assert response_template(tokenizer(), SimpleNamespace(model_type="llama")) is None


def test_after_a_round_has_failed_a_new_engine_takes_the_waiting_requests():
    drafter = Scripted(lambda request: 1 / 0 if request.tokens[0] == 13 else [])
    worker, ends = EngineWorker(partial(standalone_engine, tiny(), fixed(drafter), 1), 8), queue.Queue()
    requests = [worker.make_request([first], max_new_tokens=5) for first in (13, 14)]
    choices = [Choice(0, request, [], PlainText(), None, False, tokenizer()) for request in requests]
    for choice in choices:
        choice.send = lambda item: ends.put(item) if isinstance(item, ApiError | None) else None
    worker.submit(choices)
    failed, finished = ends.get(timeout=60), ends.get(timeout=60)
    worker.close()
    assert (failed.status, finished) == (500, None) and "ZeroDivisionError" in str(failed)
    assert [request.finish_reason for request in requests] == ["error", "length"]


def test_an_engine_that_cannot_start_raises_at_once():
    with pytest.raises(ConfigError, match="no such folder"):
        EngineWorker(partial(standalone_engine, tiny(), "./nowhere", 1), 8)
