"""/v1/responses through the `openai` client, whose own types check each reply and event."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY | {"additionalProperties": False}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def respond(server, reply, **fields):
    """Return the response, once the stream is known to give the same one."""
    server.puppet.reply = reply
    fields = {"model": "m", "input": "Go on.", "temperature": 0} | fields
    whole = Response.model_validate(server.openai.responses.create(**fields).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in server.openai.responses.create(**fields, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = [event.item for event in events if event.type == "response.output_item.done"]
    for index, item in enumerate(streamed):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(getattr(event, "delta", "") for event in own) == (text if getattr(item, "summary", True) else "")
    kept = [item for item in streamed if item.status == "completed" or whole.status == "incomplete"]
    assert kept == events[-1].response.output
    ids = {"id", "call_id"}
    assert [item.model_dump(exclude=ids) for item in kept] == [item.model_dump(exclude=ids) for item in whole.output]
    return whole


def test_a_turn_with_reasoning_text_and_calls_goes_back_as_the_same_prompt_as_a_chats(server):
    turn = f"<think>\nHm.\n</think>\n\nSo.\n{call('weather', city='Oslo')}\n{call('weather', city='Bern')}"
    response = respond(server, turn, instructions="Be brief.", tools=[WEATHER], reasoning={"summary": "auto"})
    reasoning, message, *calls = response.output
    assert (reasoning.summary[0].text, reasoning.content[0].text, message.content[0].text) == ("Hm.", "Hm.", "So.")
    assert [json.loads(item.arguments)["city"] for item in calls] == ["Oslo", "Bern"]
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (len(turn) - 55 + 1, 7)

    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Wet."} for item in calls]
    history = [{"role": "user", "content": "Go on."}, *response.output, *results]
    again = respond(server, "Done.", instructions="Be brief.", input=history, tools=[WEATHER])
    assert again.output_text == "Done." and again.usage.input_tokens_details.cached_tokens > usage.input_tokens
    assert server.puppet.prompts[-1].startswith(
        f"{server.puppet.prompts[-3]}{turn}<|eos|><|tool|>{calls[0].call_id}Wet."
    )


def test_reasoning_has_no_summary_unless_one_is_asked_for(server):
    reasoning, _ = respond(server, "<think>Hm.</think>So.").output
    assert (reasoning.summary, reasoning.content[0].text) == ([], "Hm.")


def test_the_sdks_stream_helper_parses_a_structured_answer(server):
    class Place(pydantic.BaseModel):
        city: str

    server.puppet.reply = '{"city": "Bern"} or so'
    with server.openai.responses.stream(model="m", input="Go on.", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Bern")


def test_namespaces_and_custom_tools_are_functions_and_hosted_tools_are_left_out(server):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+b"}}
    tools = [{"type": "web_search"}, patch, {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    response = respond(server, call("patch", input='a"\n') + call("sky__weather", city="Oslo"), tools=tools)
    custom, function = response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a"\n')
    assert (function.namespace, function.name) == ("sky", "weather")
    assert "a+b" in server.puppet.prompts[-1] and "web_search" not in server.puppet.prompts[-1]
    respond(server, "", input=[*response.output, {"type": "custom_tool_call_output", "call_id": "a", "output": "OK"}])
    assert call("patch", input='a"\n') + "\n" + call("sky__weather", city="Oslo") in server.puppet.prompts[-1]


def test_a_tool_choice_holds(server):
    tools = [WEATHER, WEATHER | {"name": "sun"}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "sun"}]}
    for choice in ({"type": "function", "name": "sun"}, allowed):
        (item,) = respond(server, call("weather"), tools=tools, tool_choice=choice).output
        assert (item.name, item.arguments) == ("sun", '{"city": "Oslo"}')
    assert respond(server, call("sun"), tools=tools, tool_choice="none").output_text == call("sun")
    assert len(respond(server, call("sun") * 2, tools=tools, parallel_tool_calls=False).output) == 1


def test_a_cut_call_is_incomplete_and_a_malformed_one_is_text(server):
    cut = respond(server, call("weather", city="Oslo"), tools=[WEATHER], max_output_tokens=48)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[0].status, cut.output[0].arguments) == ("incomplete", '{"city": "Osl')
    broken = '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>'
    assert [item.type for item in respond(server, broken, tools=[WEATHER]).output] == ["message"]
    late = respond(server, f"<think>{broken}{call('weather')}", tools=[WEATHER])
    assert [item.arguments for item in late.output if item.type == "function_call"] == ["{}"]


def test_logprobs_are_a_chats(server):
    (entries,) = (part.logprobs for part in respond(server, "Yes", top_logprobs=2).output[0].content)
    messages = [{"role": "user", "content": "Go on."}]
    chat = server.openai.chat.completions.create(model="m", messages=messages, logprobs=True, top_logprobs=2)
    assert [entry.to_dict() for entry in entries] == [entry.to_dict() for entry in chat.choices[0].logprobs.content]


def test_what_codex_sends_besides_changes_nothing(server):
    extras = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    extras |= {"background": False, "extra_body": {"client_metadata": {"turn_id": "1"}}, "truncation": "auto"}
    assert (
        respond(server, None, max_output_tokens=8, **extras).output_text
        == respond(server, None, max_output_tokens=8).output_text
    )
    respond(server, "", reasoning={"effort": "none"})
    assert server.puppet.prompts[-1].endswith("<think></think>")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
        ({"background": True}, "background", "keeps no state"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "keeps no state"),
        ({"input": [{"type": "web_search_call"}]}, "input.0", "must be a message"),
        ({"input": []}, "input", "1 to 2048 messages"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "file:///a"}]}]},
            "input",
            "no URL",
        ),
        ({"tools": [{"type": "apply_patch"}]}, "tools.0", "describe it as a function"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "same name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 3}}}}, "text.format", "enforced"),
    ],
)
def test_a_refusal_names_its_field_and_its_cause(server, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.openai.responses.create(**{"model": "m", "input": "Go on."} | fields)
    assert refusal.value.param == param


def test_a_failure_ends_the_stream_with_a_failed_response(server, monkeypatch):
    monkeypatch.setattr("spec_plugins.serve.choice.Choice._new_delta", lambda choice: 1 / 0)
    *_, last = server.openai.responses.create(model="m", input="Go on.", stream=True)
    assert (EVENT.validate_python(last.to_dict()).type, last.response.error.code) == ("response.failed", "server_error")
