"""/v1/messages through the `anthropic` client, whose own types check each reply and event."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

USER = [{"role": "user", "content": "Go on."}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY | {"additionalProperties": False}}
THINKING = {"type": "adaptive"}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def ask(server, reply, **fields):
    """Return the message, once the SDK is known to make the same one of the stream."""
    server.puppet.reply = reply
    fields = {"model": "m", "messages": USER, "max_tokens": 300, "extra_body": {"temperature": 0}} | fields
    whole = Message.model_validate(server.anthropic.messages.create(**fields).to_dict())
    for event in server.anthropic.messages.create(**fields, stream=True):
        EVENT.validate_python(event.to_dict())
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()

    def contents(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert contents(streamed) == contents(whole)
    return whole


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_turn_with_thinking_text_and_calls_goes_back_as_the_model_wrote_it(server, display):
    turn = f"<think>\nHm.\n</think>\n\nSo.\n{CALL}\n{CALL}"
    fields = {"system": "Be brief.", "tools": [WEATHER], "thinking": THINKING | {"display": display}}
    message = ask(server, turn, **fields)
    thinking, text, *uses = message.content
    assert (thinking.thinking, text.text) == ("Hm." * (display == "summarized"), "So.")
    assert ([use.input for use in uses], message.stop_reason) == ([{"city": "Oslo"}] * 2, "tool_use")
    prompt = server.puppet.prompts[-1]

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Wet.", "is_error": True} for use in uses]
    answer = {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]}
    history = [*USER, {"role": "assistant", "content": message.content}, answer]
    assert ask(server, "Done.", messages=history, **fields).stop_reason == "end_turn"
    tools = "".join(f"<|tool|>{use.id}Error: Wet.<|eos|>" for use in uses)
    assert server.puppet.prompts[-1] == f"{prompt}{turn}<|eos|>{tools}<|user|>And?<|eos|><|assistant|>"


def test_thinking_is_off_unless_asked_for_and_ends_at_its_budget(server):
    ask(server, "")
    assert server.puppet.prompts[-1].endswith("<think></think>")
    message = ask(server, "<think>" + "a" * 20 + "bc", thinking={"type": "enabled", "budget_tokens": 20})
    assert (message.content[0].thinking, message.content[1].text) == ("a" * 19, "bc")
    shape = {"format": {"type": "json_schema", "schema": WEATHER["input_schema"]}}
    message = ask(server, "<think>" + "a" * 30, thinking={"type": "enabled", "budget_tokens": 9}, output_config=shape)
    assert (message.content[0].thinking, json.loads(message.content[1].text)) == ("a" * 8, {"city": "Oslo"})


def test_a_stop_sequence_a_limit_and_a_prefill(server):
    stopped = ask(server, "alpha beta", stop_sequences=["beta"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("alpha ", "stop_sequence", "beta")
    assert ask(server, "alpha", max_tokens=2).stop_reason == "max_tokens"
    assert ask(server, " is", messages=[*USER, {"role": "assistant", "content": "It"}]).content[0].text == " is"
    assert server.puppet.prompts[-1].endswith("<|assistant|>It")
    begun = ask(server, "m.</think>So.", messages=[*USER, {"role": "assistant", "content": "<think>H"}])
    assert (begun.content[0].thinking, begun.content[1].text) == ("m.", "So.")


def test_a_client_never_sees_a_call_that_was_cut(server):
    message = ask(server, "So.\n" + CALL, tools=[WEATHER], max_tokens=52)
    assert ([block.type for block in message.content], message.stop_reason) == (["text"], "max_tokens")


def test_a_tool_choice_holds_and_a_deferred_tool_waits_for_its_reference(server):
    tools = [WEATHER, WEATHER | {"name": "sun", "defer_loading": True}, {"type": "web_search_20250305", "name": "web"}]
    assert ask(server, CALL, tools=tools, tool_choice={"type": "tool", "name": "sun"}).content[0].name == "sun"
    assert ask(server, "No.", tools=tools, tool_choice={"type": "any"}).content[0].name == "weather"
    assert not any(name in server.puppet.prompts[-1] for name in ('"sun"', '"web"'))
    assert (
        len(ask(server, CALL * 2, tools=tools, tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content)
        == 1
    )
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "sun"}]}
    ask(server, "", tools=tools, messages=[{"role": "user", "content": [result]}])
    assert '"sun"' in server.puppet.prompts[-1]


def test_the_counts_add_up_and_a_billing_header_spoils_no_cached_prompt(server):
    def system(version):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version={version};"}
        return [header, {"type": "text", "text": "Mind the gap. " * 9, "cache_control": {"type": "ephemeral"}}]

    count = server.anthropic.messages.count_tokens(model="m", messages=USER, system=system(1)).input_tokens
    cold, warm = (
        server.anthropic.messages.create(model="m", messages=USER, system=system(version), max_tokens=0).usage
        for version in (1, 2)
    )
    assert (cold.input_tokens, cold.cache_creation_input_tokens, cold.cache_read_input_tokens) == (count - 128, 128, 0)
    assert (warm.input_tokens, warm.cache_creation_input_tokens, warm.cache_read_input_tokens) == (count - 128, 0, 128)
    assert ask(server, "", system="Mind the gap. " * 9).usage.input_tokens == count


@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"model": "other"}, 404, "not_found_error", "served-model-name"),
        ({"system": "a" * 3000}, 400, "invalid_request_error", "^prompt is too long"),
        ({"container": "a"}, 400, "invalid_request_error", "container"),
        ({"tools": [{"name": "a"}]}, 400, "invalid_request_error", "input_schema"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "only Anthropic's"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
            400,
            "invalid_request_error",
            "use_id",
        ),
        (
            {"tools": [WEATHER], "messages": [*USER, {"role": "assistant", "content": "<tool_call>"}]},
            400,
            "invalid_request_error",
            "begun a tool call",
        ),
    ],
)
def test_a_refusal_has_anthropics_shape(server, fields, status, kind, cause):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        server.anthropic.messages.create(**{"model": "m", "messages": USER, "max_tokens": 1} | fields)
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert re.search(cause, body["error"]["message"])
