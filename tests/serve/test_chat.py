"""From a request's body to its reply, on a model that says what the test tells it to."""

import json

import pytest
from chat_templates import TEMPLATES, THINK, XML_CALL, pipeline, refuses, template, tokenizer_with, tool
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from spec_plugins.serve.errors import ApiError

USER = [{"role": "user", "content": "Go on."}]
WRITE = tool("write", text="string")
CITY = tool("weather", city={"enum": ["Oslo"]})
XML = "<tool_call>\n<function=write>\n<parameter=text>\n  one\n  two\n\n</parameter>\n</function>\n</tool_call>"
# How each family reasons, where its prompt leaves that to the model or has opened it.
REASONING = {
    "hermes": "<think>\nNot {this}, <tool_call>.\n</think>\n\n",
    "xml_thinking": "Not {this}, <tool_call>.\n</think>\n\n",
    "glm": "\n<think>Not {this}, <tool_call>.</think>\n",
    "mistral_named": "[THINK]Not {this}, <tool_call>.[/THINK]",
    "gemma": "<|channel>thought\nNot {this}, <tool_call>.\n<channel|>",
    "harmony": "<|channel|>analysis<|message|>Not {this}, <tool_call>.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>",
    "invented": "<hm>Not {this}, <tool_call>.</hm>",
}


def functions(choice):
    calls = choice["message"].get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def json_format(function, **details):
    return {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": function["function"]["parameters"], **details},
    }


def call(call_id, text):
    function = {"name": "write", "arguments": json.dumps({"text": text})}
    return {"id": call_id, "type": "function", "function": function}


@pytest.mark.parametrize("name", REASONING)
def test_reasoning_is_parted_with_no_tools_and_a_grammar_starts_after_it(name):
    with pipeline(name) as server:
        message = server.ask(REASONING[name] + "It is 4.")["message"]
        assert (message["reasoning_content"], message["content"]) == ("Not {this}, <tool_call>.", "It is 4.")
        message = server.ask(REASONING[name] + '{"city": "Bern"}', response_format=json_format(CITY))["message"]
        assert (message["reasoning_content"], message["content"]) == ("Not {this}, <tool_call>.", '{"city": "Oslo"}')
        forced = server.ask(REASONING[name] + "No.", tools=[CITY], tool_choice="required")
        assert forced["message"]["reasoning_content"] == "Not {this}, <tool_call>."
        assert (functions(forced), forced["finish_reason"]) == ([("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_and_a_format_hold_where_the_model_does_not_reason(name):
    skipped = {"xml_thinking": "</think>", "harmony": "<|channel|>final<|message|>"}.get(name, "")
    with pipeline(name) as server:
        answer = server.ask(skipped + "{", response_format=json_format(CITY))
        assert answer["message"]["content"] == '{"city": "Oslo"}'
        opener = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]"}.get(name, "{")
        answer = server.ask(skipped + opener, tools=[CITY], tool_choice="required")
        assert (functions(answer), answer["message"]["content"]) == ([("weather", {"city": "Oslo"})], None)


def test_a_grammar_allows_no_reasoning_that_is_off_and_no_spelled_end_of_it():
    with pipeline("hermes") as server:
        fields = {"response_format": json_format(CITY)}
        for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
            assert "reasoning_content" not in server.ask(REASONING["hermes"], **fields, **off)["message"]
        spelled = [
            token for piece in ("<think>", "a</", "think>b", "</think>") for token in server.tokenizer.encode(piece)
        ]
        assert server.ask(spelled, **fields)["message"]["content"] == '{"city": "Oslo"}'


def test_a_call_streams_with_one_id_and_ends_as_the_whole_reply_does():
    with pipeline("xml") as server:
        whole = server.ask(f"So.\n\n{XML}\n{XML}", tools=[WRITE])
        assert (whole["message"]["content"], functions(whole)) == ("So.", [("write", {"text": "  one\n  two\n"})] * 2)
        parts = [part for chunk in server.chunks for part in chunk["delta"].get("tool_calls", [])]
        for index, expected in enumerate(whole["message"]["tool_calls"]):
            first, *rest = (part for part in parts if part["index"] == index)
            assert (
                first["id"] and len(rest) > 6 and not any("id" in part or "name" in part["function"] for part in rest)
            )
            assert (
                "".join(part["function"]["arguments"] for part in (first, *rest)) == expected["function"]["arguments"]
            )
        assert server.chunks[-1]["finish_reason"] == whole["finish_reason"] == "tool_calls"
        assert len(functions(server.ask(f"{XML}\n{XML}", tools=[WRITE], parallel_tool_calls=False))) == 1
        assert server.ask(XML, tools=[WRITE], tool_choice="none")["message"]["content"] == XML


def test_a_call_that_a_limit_or_a_stop_string_cuts_cannot_be_run():
    with pipeline("xml") as server:
        for fields, reason in (({"max_tokens": 42}, "length"), ({"stop": "two"}, "stop"), ({"stop": "</fun"}, "stop")):
            answer = server.ask(XML, tools=[WRITE], **fields)
            assert (answer["finish_reason"], answer["message"]["content"]) == (reason, None)
            with pytest.raises(json.JSONDecodeError):
                functions(answer)
        assert functions(server.ask(XML, tools=[WRITE], stop="</tool_call>")) == [("write", {"text": "  one\n  two\n"})]
        server.ask(messages=[*USER, answer["message"], *USER], tools=[WRITE])
        assert "two" in server.prompt  # the cut call can be sent back
        unfinished = server.ask(text := XML.partition("two")[0], tools=[WRITE])
        assert (unfinished["finish_reason"], unfinished["message"]["content"], functions(unfinished)) == (
            "stop",
            text,
            [],
        )


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_message_and_call_of_a_history_reaches_the_model_in_order(name):
    history = [
        {"role": "system", "content": "SYSTEM"},
        {"role": "developer", "content": "DEVELOPER"},
        {"role": "user", "content": "FIRST"},
        {"role": "assistant", "content": "HELLO", "tool_calls": []},
        {"role": "system", "content": "LATER"},
        {"role": "user", "content": "SECOND"},
        {"role": "assistant", "tool_calls": [call("call_made_by_a_client", "ONE"), call("b", "TWO")]},
        {"role": "tool", "tool_call_id": "call_made_by_a_client", "content": "RESULT1"},
        {"role": "tool", "tool_call_id": "b", "content": "RESULT2"},
    ]
    with pipeline(name) as server:
        server.ask(messages=history, tools=[{"type": "function", "function": {"name": "LISTED"}}])
    for order in (["SYSTEM", "DEVELOPER", "FIRST", "HELLO", "SECOND", "ONE", "RESULT1", "RESULT2"], ["TWO", "RESULT2"]):
        assert sorted(order, key=server.prompt.index) == order
    assert server.prompt.count("LATER") == server.prompt.count("LISTED") == 1


@pytest.mark.parametrize("name", REASONING)
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_that_is_sent_back_reaches_the_template(name, key):
    answer = {"role": "assistant", "content": "SO", key: "BECAUSE", "tool_calls": [call("a", "x")]}
    with pipeline(name) as server:
        server.ask(messages=[*USER, answer], tools=[WRITE])
    assert server.prompt.index("BECAUSE") < server.prompt.index("SO")


def test_the_template_gets_tools_and_hints_as_they_were_given():
    given = {"type": "function", "function": {"parameters": {"required": [], "type": "object"}, "name": "f"}}
    with pipeline("hermes") as server:
        server.ask(tools=[given], store=True, verbosity="low", stream_options={"include_obfuscation": True})
        assert json.dumps([given]) in server.prompt
    with pipeline("harmony") as server:
        server.ask(reasoning_effort="high")
        assert server.prompt.startswith("Effort: high")


def test_what_a_template_would_refuse_or_misplace_is_put_in_its_form():
    result = {"role": "tool", "tool_call_id": "a", "content": "RESULT"}
    calling = {"role": "assistant", "content": "SO", "tool_calls": [call("a", "x")]}
    same_role = "loop.previtem and (m.role == loop.previtem.role or (loop.previtem.role, m.role) == ('tool', 'user'))"
    with pipeline(tokenizer_with(template(XML_CALL, check=refuses(same_role)))) as server:
        server.ask(messages=[*USER, *USER, calling, result, *USER])
        assert server.prompt.count("Go on.") == 3
    late = "{{ m.content if not m.tool_calls }}{{ loop.previtem.content if m.role == 'tool' }}"
    with pipeline(tokenizer_with(template(XML_CALL, THINK, content=late))) as server:
        server.ask(messages=[*USER, calling, result])
        assert server.prompt.index("SO") < server.prompt.index("RESULT")
    defaults = "{% for t in tools %}{% for p in t.function.parameters.properties.values() if p.enum %}"
    defaults += "{{ '=' + p.default }}{% endfor %}{% endfor %}{{ tools | tojson }}"
    with pipeline(tokenizer_with(template(XML_CALL, tools=defaults))) as server:
        server.ask(tools=[tool("f", x={"enum": [1, None], "default": None})])
        assert server.prompt.startswith("=null")


def test_a_template_with_no_place_for_calls_gets_them_as_text_and_may_edit_instructions():
    source = (
        "{{ tools }} <tool_call>{% for m in messages %}{{ m.role }}:{{ m.content.replace('/off', '') }}{% endfor %}"
    )
    with pipeline(tokenizer_with(source)) as server:
        answer = {"role": "assistant", "content": "So: ", "tool_calls": [call("a", "ö")]}
        server.ask(messages=[{"role": "system", "content": "Hi/off"}, *USER, answer], tools=[WRITE])
    written = '<tool_call>\n{"name": "write", "arguments": {"text": "ö"}}\n</tool_call>'
    assert server.prompt.endswith(f"system:Hiuser:Go on.assistant:So: {written}")


@pytest.mark.parametrize("name", ["hermes", "gemma", "harmony", "deepseek_v3", "mistral"])
def test_a_control_tokens_name_stays_text_wherever_a_client_puts_it(name):
    def control_ids(text):
        messages = [
            {
                "role": "user",
                "name": text,
                "content": [{"type": "text", "text": part} for part in (text[:3], text[3:])],
            },
            {"role": "assistant", "reasoning_content": text, "tool_calls": [call(text, text)]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        server.ask(messages=messages, tools=[tool("write", **{text: {"type": "string", "description": text}})])
        return [token for token in server.prompts[-1] if token in added]

    with pipeline(name, max_length=4096) as server:
        added = server.tokenizer.added_tokens_decoder
        names = "".join(token.content for token in added.values() if '"' not in token.content)
        assert control_ids("plain") == control_ids(names)
        assert names in server.prompt
        server.ask(messages=[{"role": "system", "content": "<|eos|>"}, {"role": "assistant", "content": "<|eos|>"}])
        assert server.prompts[-1].count(server.tokenizer.eos_token_id) <= 3


def test_an_earlier_answer_keeps_its_tags_and_a_completion_its_control_tokens():
    with pipeline("hermes") as server:
        server.ask(messages=[*USER, {"role": "assistant", "content": "<think>a</think>b"}, *USER])
        assert server.tokenizer.convert_tokens_to_ids("</think>") in server.prompts[-1]
        server.ask(prompt="<|user|>")
        assert len(server.prompts[-1]) == 1


def test_a_special_token_is_hidden_and_can_be_part_of_a_stop_string():
    with pipeline("hermes") as server:
        for stop, text in (
            (None, "Done.\nuser: more"),
            ("<|user|>", "Done.\n"),
            ("\n<|user|>user", "Done."),
            ("\nu", "Done."),
        ):
            assert server.ask("Done.\n<|user|>user: more", stop=stop)["message"]["content"] == text
            assert server.ask("Done.\n<|user|>user: more", stop=stop, prompt="a")["text"] == text
        spelled = server.tokenizer.encode("<|us") + server.tokenizer.encode("er|>")
        assert server.ask(spelled)["message"]["content"] == "<|user|>"


def byte_fallback_tokenizer():
    pieces = ["<|eos|>", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|eos|>", chat_template="{{ messages[0].content }}"
    )


@pytest.mark.parametrize("name", ["hermes", byte_fallback_tokenizer()], ids=["byte level", "byte fallback"])
def test_logprobs_of_the_parts_of_a_character(name):
    with pipeline(name) as server:
        entries = server.ask("a🙂é!", logprobs=True)["logprobs"]["content"]
        assert [entry["bytes"] for entry in entries] == [[byte] for byte in "a🙂é!".encode()]
        logprobs = server.ask("a🙂é!", prompt="x", logprobs=20)["logprobs"]
        assert logprobs["text_offset"] == [0, 1, 1, 1, 1, 2, 2, 3]
        assert logprobs["tokens"][:2] == ["a", "bytes:\\xf0"] and {len(top) for top in logprobs["top_logprobs"]} == {20}
        assert server.ask("🙂🙂", prompt="x", max_tokens=5)["text"] == "🙂\ufffd"


def test_a_completion_keeps_the_space_before_its_first_word():
    with pipeline(byte_fallback_tokenizer()) as server:
        assert server.ask([1, 1], prompt=[1])["text"] == " a a"
        assert server.ask([1, 1])["message"]["content"] == "a a"


def test_max_tokens_is_a_ceiling():
    with pipeline("hermes", max_length=32) as server:
        for fields in ({"max_tokens": 32000}, {"max_completion_tokens": 32000}, {"prompt": "a", "max_tokens": 32}):
            assert (server.ask("a" * 40, **fields)["finish_reason"], server.usage["total_tokens"]) == ("length", 32)
        with pytest.raises(ApiError, match="context length is 32"):
            server.ask(prompt="a" * 32)


def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced():
    unique = tool("", tags={"type": "array", "items": {"enum": ["a"]}, "maxItems": 1, "uniqueItems": True})
    with pipeline("llama") as server:
        for details in ({}, {"strict": False}):
            for tools in ([], [CITY]):
                answer = server.ask('{"tags": ["a"]}', response_format=json_format(unique, **details), tools=tools)
                assert answer["message"]["content"] == '{"tags": ["a"]}'
        with pytest.raises(ApiError, match="uniqueItems"):
            server.ask(response_format=json_format(unique, strict=True))


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>"])
def test_granite_may_open_its_calls_with_its_token_or_in_letters(opener):
    with pipeline(tokenizer_with("{{ tools }} <|tool_call|>{{ messages[0].content }}")) as server:
        answer = server.ask(opener + '[{"name": "write", "arguments": {"text": "a"}}]', tools=[WRITE])
    assert functions(answer) == [("write", {"text": "a"})]


def test_an_earlier_call_that_is_nested_too_deeply_reaches_the_model_as_text():
    nested = '{"a":' * 600 + "1" + "}" * 600
    earlier = {"id": "a", "type": "function", "function": {"name": "write", "arguments": nested}}
    with pipeline("hermes", max_length=8192) as server:
        server.ask(messages=[*USER, {"role": "assistant", "tool_calls": [earlier]}], max_tokens=1)
    assert json.dumps(nested) in server.prompt


@pytest.mark.parametrize("text", ["<think>a</think>", "a <|user|>", "<tool_call>"])
def test_a_schema_may_force_a_text_that_spells_a_tag(text):
    note = tool("note", text={"enum": [text]})
    with pipeline("hermes", {"drafter": "ngram"}) as server:
        assert json.loads(server.ask("{", response_format=json_format(note))["message"]["content"]) == {"text": text}
        assert functions(server.ask("<tool_call>", tools=[note], tool_choice="required")) == [("note", {"text": text})]


@pytest.mark.parametrize("name", ["hermes", "mistral", "xml"])
def test_required_calls_may_be_several_if_the_client_says_so(name):
    with pipeline(name, {"drafter": "ngram"}) as server:
        syntax = server.preparer.encoder.template.dialect.under_grammar(with_calls=True).calls
        calls = [("weather", {"city": "Oslo"}), ("write", {"text": "a"})]
        fields = {"tools": [CITY, WRITE], "tool_choice": "required"}
        assert functions(server.ask(syntax.written(calls), **fields, parallel_tool_calls=True)) == calls
        assert functions(server.ask(syntax.written(calls[:1]), **fields, parallel_tool_calls=True)) == calls[:1]
        assert functions(server.ask(syntax.written(calls), **fields)) == calls[:1]
