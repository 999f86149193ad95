"""What is known of a call or forced by a grammar takes no pass of its own, and changes no token."""

import json

import pytest
from chat_templates import pipeline, tool
from helpers import Scripted, fixed, tiny

from spec_plugins.engine.standalone import standalone_engine

pytestmark = pytest.mark.slow

EDIT = tool("edit_file", path="string", line="integer", replacement="string")
TOOLS = [EDIT, tool("read_file", path="string")]
SILENT = fixed(Scripted(lambda request: []), 31)
CITY = tool("", city={"enum": ["Oslo", "Bern"]}, is_capital_of_its_country="boolean")["function"]["parameters"]


def written(server, name, **arguments):
    template = server.preparer.encoder.template
    return template.written_call(template.dialect, (name, arguments)).strip()


@pytest.mark.parametrize("name", ["hermes", "xml", "glm", "gemma", "deepseek_v3", "invented"])
def test_a_calls_markup_takes_no_passes(name):
    with pipeline(name, SILENT) as server:
        text = written(server, "edit_file", path="a", line=7, replacement="b")
        (call,) = server.ask(text, tools=TOOLS)["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"path": "a", "line": 7, "replacement": "b"}
    # With a token for each byte, a pass goes to each value, and to each byte of a tag until that is whole.
    cues = {"xml": 3 * len("\n</parameter>"), "invented": len("<act>") + 3 * len("</v>")}.get(name, 0)
    assert server.usage["speculation"]["target_passes"] <= 15 + cues < server.usage["completion_tokens"]


def test_a_grammars_forced_tokens_take_no_passes_even_while_the_policy_rests():
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    for assistant in (SILENT, {"drafter": "ngram"}):
        with pipeline("hermes", assistant) as server:
            answer = server.ask('{"city": "Bern", "is_capital_of_its_country": true}', response_format=shape)
        assert json.loads(answer["message"]["content"]) == {"city": "Bern", "is_capital_of_its_country": True}
        assert server.usage["speculation"]["target_passes"] <= 5


def test_a_scaffold_moves_no_token_and_no_logprob():
    def answers(assistant):
        with pipeline("hermes", assistant | {"verifier": "coupled"}) as server:
            fields = {"tools": TOOLS, "tool_choice": "required", "logprobs": True, "max_tokens": 90}
            return [server.ask(temperature=seed % 2, seed=seed, **fields)["logprobs"] for seed in range(4)]

    assert answers({"draft_tokens": 0}) == answers(fixed("ngram", 12))


def test_an_edit_that_quotes_a_numbered_file_in_json_is_drafted_across_its_lines():
    lines = [f'{word}("{word[::-1]}")' for word in ("alpha", "brick", "cedar", "dingo", "eagle", "flute", "gnome")]
    listing = "\n".join(f"{number:6}\t{line}" for number, line in enumerate(lines, 1))
    with pipeline("hermes", fixed("ngram", 31)) as server:
        text = written(server, "edit_file", path="a", line=7, replacement="\n".join(lines))
        server.ask(text, messages=[{"role": "tool", "tool_call_id": "a", "content": listing}], tools=TOOLS)
    assert server.usage["speculation"]["target_passes"] <= 18


@pytest.mark.parametrize("scaffold", [lambda: 1 / 0, lambda: [3, 10**6]], ids=["raises", "no token"])
def test_a_faulty_scaffold_fails_no_request(scaffold):
    with standalone_engine(tiny(), SILENT, 2) as (engine, make_request):
        requests = [make_request([1, 2], max_new_tokens=6) for _ in range(2)]
        requests[0].scaffold = scaffold
        for request in requests:
            engine.add(request)
        while engine.has_unfinished_requests:
            engine.step()
    assert requests[0].output_ids == requests[1].output_ids and len(requests[0].output_ids) == 6
