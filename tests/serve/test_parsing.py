"""The output parser. Its oracle is the round trip: what a template renders, the parser must give back."""

import json
import os
import random
import re
from functools import cache
from itertools import pairwise

import pytest
from chat_templates import PUBLISHED, TEMPLATES, TOOLS, template, tokenizer_with

from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.parsing.turn import Parts
from spec_plugins.serve.template_traits import TemplateTraits

ALL = TEMPLATES | PUBLISHED
CASES = int(os.environ.get("SPEC_PLUGINS_CASES", 60))
WORDS = [
    "a",
    "Oslo",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "é",
    "🙂",
    '"',
    "\\",
    "\\n",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "<",
    ">",
]
WORDS += ["12", "true", "None", "<tool", "</para", "<b>", "```", "'", "\r\n", '{"name": 1}']
TAGS = [
    "</tool_call>",
    "<tool_call>",
    "</think>",
    "<think>",
    "</parameter>",
    "</function>",
    "</arg_value>",
    "<tool_call|>",
]
END_OF_TURN = r"(<\|(eos|im_end|eot_id|return|call)\|>|<turn\|>|<\|tool_response>)\s*$"


@cache
def traits_of(name):
    tokenizer = tokenizer_with(ALL[name])
    return tokenizer, TemplateTraits(tokenizer)


def text(rng, words=WORDS):
    return "".join(rng.choices(words, k=rng.randint(0, 8)))


def value(rng, depth=0):
    """Return a value, and a schema that tells its type."""
    kind = rng.choice(["string"] * 4 + ["integer", "number", "boolean", "null"] + ["array", "object"] * (depth < 2))
    made = {
        "string": lambda: text(rng, WORDS + [f"{tag}x" for tag in TAGS]),
        "integer": lambda: rng.randint(-99, 10**12),
        "number": lambda: rng.choice([0.5, -1e-7, 3]),
        "boolean": lambda: rng.random() < 0.5,
        "null": lambda: None,
        "array": lambda: [value(rng, depth + 1)[0] for _ in range(rng.randint(0, 3))],
        "object": lambda: {f"k:{index} x": value(rng, depth + 1)[0] for index in range(rng.randint(0, 3))},
    }[kind]()
    nullable = [kind] if made == "None" else [kind, "null"]
    return made, rng.choice([{"type": kind}, {"anyOf": [{"type": name} for name in nullable]}, {"enum": [made]}])


def random_turn(name, rng):
    """Return a prompt, the output that the template renders after it, the tools, and the turn that it shows."""
    _, traits = traits_of(name)
    calls, tools = [], {"unused": {}}
    for index in range(rng.choice([0, 1, 1, 3]) if traits.call_format.max_calls > 1 else rng.randint(0, 1)):
        members = {key: value(rng) for key in rng.sample(["path", "old-text", "n2", "name"], rng.randint(0, 3))}
        calls.append(
            (rng.choice(["get", "mcp.fs-read_"]) + str(index), {key: pair[0] for key, pair in members.items()})
        )
        tools[calls[-1][0]] = {"type": "object", "properties": {key: pair[1] for key, pair in members.items()}}
    content, reasoning = f"C{text(rng)}c", f"R{text(rng, [*WORDS, '<tool_call>'])}r"
    has_content = not calls or (rng.random() < 0.5 and not traits.dialect.has_channels)
    message = {"role": "assistant", "content": content if has_content else ""}
    if calls:
        message = traits.call_format.message(
            [(f"id{index}", call) for index, call in enumerate(calls)], message["content"]
        )
    message[traits.reasoning_key] = reasoning
    listed = [{"type": "function", "function": {"name": key, "description": "", "parameters": {}}} for key in tools]
    options = {"tools": listed, "enable_thinking": True}
    question = [{"role": "user", "content": "Go on."}]
    prompt = traits.render(question, add_generation_prompt=True, **options)
    whole = traits.render([*question, message], **options)
    assert whole.startswith(prompt)
    output = re.sub(END_OF_TURN, "", whole.removeprefix(prompt))
    # Some templates leave out the reasoning, or the content beside a call.
    return prompt, output, tools, (reasoning * (reasoning in output), content * (content in output), calls)


def parse(name, pieces, prompt="", tools=None, was_cut=False, dialect=None, **options):
    parser, parts = OutputParser(dialect or traits_of(name)[1].dialect, prompt, tools, **options), Parts()
    for piece in pieces:
        parts.extend(parser.feed(piece))
    parts.extend(parser.end(was_cut))
    return parts


def calls_of(parts):
    return [(call.name, json.loads(call.arguments)) for call in parts.calls if call.index not in parts.malformed]


def split(output, rng):
    cuts = sorted(rng.sample(range(len(output) + 1), rng.randint(0, len(output) // 2)))
    return [output[start:stop] for start, stop in pairwise([0, *cuts, len(output)])]


@pytest.mark.parametrize("name", ALL)
def test_a_rendered_turn_parses_back_whole_and_in_any_split(name):
    shown = set()
    for seed in range(CASES):
        rng = random.Random(seed)
        prompt, output, tools, turn = random_turn(name, rng)
        whole = parse(name, [output], prompt, tools)
        found = whole.reasoning, whole.content.strip(), calls_of(whole)
        assert json.dumps(found, sort_keys=True) == json.dumps(turn, sort_keys=True), output
        assert whole == parse(name, output, prompt, tools) == parse(name, split(output, rng), prompt, tools), output
        shown |= {index for index, part in enumerate(turn) if part}
    assert shown >= {1, 2} and (0 in shown or name in ("xml", "llama", "mistral", "deepseek_r1", *PUBLISHED))


@pytest.mark.parametrize("name", ALL)
def test_a_call_that_was_cut_is_never_valid_json(name):
    num_partial = 0
    for seed in range(CASES // 6):
        prompt, output, tools, (_, _, calls) = random_turn(name, random.Random(seed))
        for length in range(len(output)):
            for call in parse(name, [output[:length]], prompt, tools, was_cut=True).calls:
                try:
                    assert (call.name, json.loads(call.arguments)) == calls[call.index], output[:length]
                except ValueError:
                    num_partial += 1
    assert num_partial


@pytest.mark.parametrize("name", ALL)
def test_damaged_output_parses_alike_in_any_split(name):
    for seed in range(CASES):
        rng = random.Random(seed)
        prompt, output, tools, _ = random_turn(name, rng)
        start = rng.randrange(len(output))
        output = output[:start] + text(rng, WORDS + TAGS) + output[start + rng.randint(0, 12) :]
        whole = parse(name, [output], prompt, tools)
        assert whole == parse(name, output, prompt, tools), output
        assert all(isinstance(arguments, dict) for _, arguments in calls_of(whole))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_string_argument_streams_before_its_end(name):
    _, traits = traits_of(name)
    message = traits.call_format.message([("id", ("write", {"text": "first line, and STOP here"}))])
    turn = traits.render([message]).rpartition("<|assistant|>")[2]
    tools = {"write": {"properties": {"text": {"type": ["string", "null"]}}}}
    (call,) = OutputParser(traits.dialect, "", tools).feed(turn.removeprefix("Effort: ").partition("STOP")[0]).calls
    assert call.arguments.rstrip() == '{"text": "first line, and'


CALL = '<tool_call>\n{"name": "sun", "arguments": {"day": "mön"}}\n</tool_call>'


@pytest.mark.parametrize(
    "broken",
    [CALL[:30], CALL.replace("}}", "}"), CALL.replace("name", "nom"), CALL.replace('"mön"', "mön"), "<tool_call>3 so"],
)
def test_a_malformed_call_stays_text(broken):
    parts = parse("hermes", f"Hm: {broken}")
    assert (parts.content, calls_of(parts)) == (f"Hm: {broken}", [])
    assert calls_of(parse("hermes", f"{CALL}\n{broken}")) == [("sun", {"day": "mön"})]


def xml(text):
    return f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "output", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"x": 1}, "name": "f"}</tool_call>', [{"x": 1}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', [{"x": 1}]),
        ("hermes", '<tool_call>{"name":"f"}</tool_call><tool_call>{"name":"f","arguments":{}}', [{}, {}]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": "a\nb"}}</tool_call>', [{"x": "a\nb"}]),
        ("xml", xml("a").removeprefix("<tool_call>\n"), [{"x": "a"}]),
        ("xml", xml("a").removesuffix("</tool_call>"), [{"x": "a"}]),
        ("xml", "<tool_call><function=f><parameter=x>a</parameter></function></tool_call>", [{"x": "a"}]),
        ("glm", "<tool_call>f<arg_key>x</arg_key><arg_value> a </arg_value></tool_call>", [{"x": " a "}]),
        ("llama", '{"type": "function", "name": "f", "parameters": {}}; {"name": "f", "parameters": {}}', [{}, {}]),
        (
            "gemma",
            '<|tool_call>call:f{x:Oslo,y:{10:30:1,a:b:<|"|>c:d<|"|>}}',
            [{"x": "Oslo", "y": {"10:30": 1, "a:b": "c:d"}}],
        ),
        ("hermes", '<think>Look it up.\n<tool_call>{"name": "f", "arguments": {}}</tool_call>', [{}]),
        ("mistral_named", '[TOOL_CALLS]f[ARGS]{"x": 1}', [{"x": 1}]),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}', [{"x": 1}]),
    ],
)
def test_what_models_write_unlike_their_templates(name, output, arguments):
    parts = parse(name, output, tools={"f": {}})
    assert (parts.content, calls_of(parts)) == ("", [("f", members) for members in arguments])


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "12 apples", "12 apples"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"$ref": "#/$defs/name"}, "true", "true"),
        ({"$ref": "#/properties/x"}, "true", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({}, '"quoted"', '"quoted"'),
        (True, '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, written, meant):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"name": {"type": "string"}}}}
    ((_, arguments),) = calls_of(parse("xml", [xml(written)], tools=tools))
    assert repr(arguments) == repr({"x": meant})


@pytest.mark.parametrize(
    "content",
    ['{"name": "Bob", "parameters": {}}', '{"name": "f"}', '{"age": 3}', ' See {"name": "f", "parameters": {}}'],
)
def test_json_with_no_markup_is_content_unless_it_starts_with_a_call_of_a_tool(content):
    for was_cut in (False, True):
        assert parse("llama", content, tools={"f": {}}, was_cut=was_cut) == Parts(content)


def test_text_around_calls_and_a_single_call():
    assert parse("hermes", f"A {CALL} and {CALL}\nB\n").content == "A and\nB\n"
    parts = parse("hermes", f"{CALL}\n{CALL} more", single_call=True)
    assert (parts.content, len(parts.calls)) == ("", 1)
    assert parse("hermes", " a <think>b</think> <tool") == Parts(" a <think>b</think> <tool")


def test_a_template_that_only_asks_for_its_markup():
    asking = TemplateTraits(tokenizer_with("Use </think> and <tool_call>." + TOOLS + "{{ messages[-1].content }}"))
    parts = parse(None, f"<think>why</think>{CALL}", dialect=asking.dialect)
    assert (parts.reasoning, calls_of(parts), asking.call_format) == ("why", [("sun", {"day": "mön"})], None)


def test_a_shape_that_does_not_parse_back_needs_the_tokenizers_response_template():
    call = "<py>{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v | tojson }}, {% endfor %})</py>"
    tokenizer = tokenizer_with(template(call))
    assert not TemplateTraits(tokenizer).dialect.can_call
    field = {"open_pattern": r"<py>(?P<name>\w+)\(", "close": ")</py>", "content": "xml-inline", "repeats": True}
    field["content_args"] = {"tag_pattern": r'(?P<key>\w+)="(?P<value>.*?)"'}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"fields": {"tool_calls": field, "thinking": {"open": "<r>", "close": "</r>"}}}
    parts = parse(None, '<r>why</r>So:<py>sun(day="mon", )</py>', dialect=TemplateTraits(tokenizer).dialect)
    assert (parts.reasoning, parts.content, calls_of(parts)) == ("why", "So:", [("sun", {"day": "mon"})])
