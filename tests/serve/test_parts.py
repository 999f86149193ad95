"""The parts that a tiny model cannot be made to reach through HTTP."""

from functools import partial
from types import SimpleNamespace

import pytest
from helpers import Scripted, fixed, tiny, tokenizer
from serving import byte_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.serve.choice import Choice
from spec_plugins.serve.protocol import ApiError
from spec_plugins.serve.tool_calls import FreeCalls, JsonCall, PlainText, response_template, with_calls_as_text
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
        content, reasoning, calls = parsed(FreeCalls(template, "Write <tool_call></tool_call>. a:", []), text, size)
        return content.strip(), reasoning, calls

    assert parse(f"Let me see. {CALL}\n{CALL}") == ("Let me see.", "", [FUNCTION] * 2)
    assert parse("a < b <tool") == ("a < b <tool", "", [])
    for broken in (CALL[:30], CALL.replace("}}", "}"), CALL.replace("name", "nom"), "<tool_call>3</tool_call> so"):
        assert parse(f"Hm:{broken}") == (f"Hm:{broken}", "", [])
    if family == "qwen3":
        assert parse(f"<think>why</think>{CALL}") == ("", "why", [FUNCTION])


def test_a_call_is_written_back_as_the_model_wrote_it():
    message = {"content": "So: ", "tool_calls": [{"function": {"arguments": {"day": "mön"}, "name": "sun"}}]}
    assert with_calls_as_text(message)["content"] == f"So: {CALL}"
    assert with_calls_as_text({"content": "no"}) == {"content": "no"}


def test_a_forced_call_that_is_cut_short_stays_text():
    assert parsed(JsonCall({"sun"}), '{"name": "su', 3) == ('{"name": "su', "", [])
    assert response_template(tokenizer(), SimpleNamespace(model_type="llama")) is None


def test_after_a_round_has_failed_a_new_engine_takes_the_waiting_requests():
    drafter = Scripted(lambda request: 1 / 0 if request.tokens[0] == 13 else [])
    worker, ends, requests = EngineWorker(partial(standalone_engine, tiny(), fixed(drafter), 1), 8), [], []

    def send(item):
        if isinstance(item, ApiError | None):
            ends.append(item)
        if len(ends) == 2:
            worker.stop()

    def submit(make_request):
        requests.extend(make_request([first], max_new_tokens=5) for first in (13, 14))
        choices = [Choice(0, request, [], PlainText(), None, False, tokenizer()) for request in requests]
        for choice in choices:
            choice.send = send
        worker.submit(choices)

    worker.run(submit)
    failed, finished = ends
    assert (failed.status, finished) == (500, None) and "ZeroDivisionError" in str(failed)
    assert [request.finish_reason for request in requests] == ["error", "length"]


def test_a_completion_keeps_the_space_before_its_first_word():
    core = Tokenizer(models.WordLevel({f"▁w{index}": index for index in range(48)}, "▁w0"))
    core.decoder, pieces = decoders.Metaspace(), []
    with standalone_engine(tiny(), "ngram", 1) as (engine, make_request):
        request = make_request([5, 9], max_new_tokens=2)
        choice = Choice(0, request, [], PlainText(), None, False, PreTrainedTokenizerFast(tokenizer_object=core))
        choice.send = lambda delta: pieces.append(delta.parts.content)
        choice.continue_text([5, 9])
        engine.add(request)
        engine.step()
    assert pieces == [f" w{token}" for token in request.output_ids]
