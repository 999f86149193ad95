import csv
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import tiny, tokenizer

from spec_plugins import ConfigError, prompts
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import Placement

ROWS = [
    {"prompt": "def café():\n    pass\u2028", "messages": [{"role": "user", "content": "other"}], "system": "other"},
    {"category": "writing", "turns": ["first", "second"]},
    {"category": "qa", "turns": ["who?"]},
    {"category": "math", "turns": ["sum"]},
]
JSON_LINES = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
TEXT = "\nName a river, please. \n\n{mañana} is a word too.\n"

TURNS = (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"))
ASKED = [{"role": role, "content": text} for role, text in TURNS]
ANSWER = {"role": "assistant", "content": "Because."}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Saves a file and reads it, as (content, task, line) for each prompt."""
    monkeypatch.chdir(tmp_path)

    def read(name, data, **saving):
        if isinstance(data, bytes):
            Path(name).write_bytes(data)
        else:
            Path(name).write_text(data, **{"encoding": "utf-8", **saving})
        return [(prompt.content, prompt.task, prompt.line) for prompt in prompts.read(name)]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(read, encoding, newline):
    saving = {"encoding": encoding, "newline": newline}
    expected = [(ROWS[0]["prompt"], "all", 1), ("first", "chat", 3), ("who?", "qa", 5), ("sum", "chat", 7)]
    for name in ("a.jsonl", "a.json", "renamed.txt", "renamed.csv"):
        assert read(name, JSON_LINES, **saving) == expected
    for name in ("a.txt", "a", "a.prompts", "headless.csv"):
        assert read(name, TEXT, **saving) == [
            ("Name a river, please.", "all", 2),
            ("{mañana} is a word too.", "all", 4),
        ]
    table = 'prompt,category\n"Say ""a, b""\ntwice",math\n\ncafé,\n'
    assert read("a.csv", table, **saving) == [('Say "a, b"\ntwice', "math", 2), ("café", "all", 5)]


@pytest.mark.parametrize(
    "text",
    [
        '["pear", "fig"] is a list. Sort it.\nName a river.',
        '["pear", "fig"]\nSort that list.',
        '["pear", ...] goes on how?\nName a river.',
        "[1, 2, 3]",
        "[INST] Hi [/INST]\n<s>Hi</s>",
        "<html> is which tag?\nName a river.",
        "Hello, world\nGoodbye, moon",
        "Write a prompt, question, or essay\nName a river.",
        "Name a river.\nquestion\nName a hill.",
        "- Name a river.\n- Name a hill.",
        "Translate: bonjour\nTranslate: merci",
        '"Hi," she said\nx = "1',
    ],
)
def test_text_that_only_resembles_another_format(read, text):
    assert read("a.txt", text) == [(line, "all", number) for number, line in enumerate(text.split("\n"), 1)]


@pytest.mark.parametrize("name", ["a.csv", "A.TSV", "a.txt"])
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("ID; Prompt ;CATEGORY\n1;a, b;qa\n", 2),
        ("category\tQuestion\nqa\ta, b\n", 2),
        ('sep=;\nprompt;category;;\n;;;\n"a, b";qa;;\n', 4),
        ('Our prompts,,\n"Exported, 2 May",,\n,,\nid,prompt,category\n1,"a, b",qa\n', 5),
        ('Author,Ada\nprompt,category\n"a, b",qa\n', 3),
        (',prompt,category\n0,"a, b",qa\n', 2),
        ('category, prompt\nqa, "a, b"\n', 2),
        ('prompt,category\n"a, b",qa,\n', 2),
        ('prompt,category\n"a, b",qa\nprompt,category\n', 2),
        ('"Who\nasked?",prompt,category\nAda,"a, b",qa\n', 3),
    ],
)
def test_tables(read, name, text, line):
    assert read(name, text) == [("a, b", "qa", line)]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_lone_column_keeps_its_commas(read, name):
    found = read(name, 'Prompt\nOne, two;three,"four"\n"Five,\nsix"\n')
    assert found == [('One, two;three,"four"', "all", 2), ("Five,\nsix", "all", 3)]


def test_a_cell_over_the_limit_of_csv(read):
    limit = csv.field_size_limit()
    assert read("a.csv", f"id,prompt\n1,{'a' * (limit + 1)}\n") == [("a" * (limit + 1), "all", 2)]
    assert csv.field_size_limit() == limit


def test_alpaca_in_a_table_and_in_an_array(read):
    expected = ["Add.\n\n1, 2", "Count."]
    table = 'Instruction,Input,Output\nAdd.,"1, 2",3\nCount.,,1\n'
    array = [{"instruction": "Add.", "input": "1, 2", "output": "3"}, {"instruction": "Count.", "input": None}]
    assert [text for text, *_ in read("a.csv", table)] == expected
    assert [text for text, *_ in read("a.json", json.dumps(array))] == expected


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
def test_json_rows_have_the_line_that_they_start_on(read, name):
    rows = ["a, ]", {"prompt": "b", "category": "qa"}, "c"]
    assert read(name, json.dumps(rows)) == [("a, ]", "all", 1), ("b", "qa", 1), ("c", "all", 1)]
    assert read(name, json.dumps(rows, indent=1)) == [("a, ]", "all", 2), ("b", "qa", 3), ("c", "all", 7)]
    assert read(name, "\n" + json.dumps(rows[1], indent=1)) == [("b", "qa", 2)]


def shared(*names):
    return [{"from": name, "value": text} for name, (_, text) in zip(names, [*TURNS, (0, "Because.")], strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*ASKED, ANSWER]},
        {"messages": ASKED, "prompt": None, "tools": None},
        {"messages": [*ASKED, ANSWER, ANSWER, ASKED[0]]},
        {"messages": [*ASKED, CALL]},
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *ASKED[1:]]},
        {"custom_id": "1", "body": {"model": "m", "messages": ASKED}},
        {"prompt": ASKED, "completion": [ANSWER]},
        [*ASKED, ANSWER],
        {"conversations": shared("system", "human", "gpt", "human", "gpt")},
        {"conversations": shared("system", "User", "Assistant", "user", "assistant")[1:], "system": "Be brief."},
        {"instruction": "Why?", "system": "Be brief.", "history": [["Hi", "Hello"]], "output": "Because."},
    ],
)
def test_a_conversation_is_all_before_its_last_answer(read, row):
    assert read("a.json", json.dumps(row)) == [(TURNS, "all", 1)]
    assert read("a.json", json.dumps([row, row])) == [(TURNS, "all", 1)] * 2
    assert read("a.txt", f"{json.dumps(row)}\n" * 2) == [(TURNS, "all", 1), (TURNS, "all", 2)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "Expected a prompt in one of 'prompt', .*'instruction'.* Found 'text'"),
        ({"prompt": " "}, "'prompt' is empty"),
        ({"prompt": 7}, "'prompt' holds no prompt: found '7'"),
        ({"instruction": "a", "input": {"b": 1}}, "Expected text in 'input'"),
        ({"instruction": "a", "history": ["b"]}, "Expected 'history'"),
        (["a" * 999, "b"], r"Expected a text, an object or a list of messages, and found .{40,50}$"),
        ({"messages": ["a"]}, "Expected a message with 'role'"),
        ({"messages": [ASKED[0], ANSWER]}, "The conversation has no user turn"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "A message has the role 'narrator'"),
        ({"messages": [{"role": "user", "content": None}]}, "A message has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ".* of type 'image_url'"),
        ({"messages": [*ASKED, CALL, {"role": "tool", "content": "1"}, ANSWER]}, ".* tool use is not read"),
        ({"messages": ASKED, "tools": [{"type": "function"}]}, "The row defines tools"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(ConfigError, match=f"a.jsonl, line 2: {message}"):
        read("a.jsonl", f'{{"prompt": "a"}}\n{json.dumps(row)}')
    with pytest.raises(ConfigError, match=f"a.json, line 1, item 2: {message}"):
        read("a.json", json.dumps(["a", row]))


REFUSED = [
    ("a.jsonl", "\n", "no prompts"),
    ("a.csv", "", "no prompts"),
    ("a.csv", "prompt\n", "no prompts"),
    ("a.txt", "id,prompt\n", "no prompts"),
    ("a.json", "[]", "no prompts"),
    ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2: Not valid JSON"),
    ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "in the value that starts on line 1"),
    ("a.txt", '[\n "a",\n "b"\n', "Not valid JSON"),
    ("a.txt", "[" * 200_000, "nested too deep"),
    ("a.csv", "id,Frage\n1,Wer?\n", "Found 'id', 'Frage'.* 'prompt', 'instruction', 'question'"),
    ("a.txt", "id\tFrage\n1\tWer?\n", "Found 'id', 'Frage'"),
    ("a.csv", "Frage\nWer ist da?\n", "Found 'Frage'"),
    ("a.csv", "body,kind\nWho?,question\nWhy?,question\n", "Found 'body', 'kind'"),
    ("a.csv", "Who is there?,qa\nWhy not?,qa\n", "No column holds the prompts"),
    ("a.csv", "prompt,Prompt\na,b\n", "Two columns are named 'prompt'"),
    ("a.csv", "id,prompt\n1,a\n2\n", "line 3: 'prompt' is empty"),
    ("a.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: The row has more cells"),
    ("a.csv", "prompt,category\na,qa\nb, c,\n", "line 3: The row has more cells"),
    ("a.csv", "prompt,\na, b\n", "line 2: The row has more cells"),
    ("a.csv", 'prompt\na\n"b\nc\n', "line 3: A cell opens with a quote"),
    ("a.csv", 'id,prompt\n1,"a\n2,"b"\n', "line 2: A cell opens with a quote"),
    ("a.yml", "- a\n- b\n", "is YAML"),
    ("a.txt", "# ours\nprompts:\n  - a\n", "is YAML"),
    ("a.txt", "- prompt: a\n- prompt: b\n", "is YAML"),
    ("a.toml", 'a = "b"\n', "is TOML"),
    ("a.txt", '[[rows]]\nprompt = "a"\n', "is TOML"),
    ("a.csv", "<!DOCTYPE html>\n<html></html>", "is HTML or XML"),
    ("a.txt", "<rows>\n <row>a</row>\n</rows>", "is HTML or XML"),
    ("a.csv", "```csv\nprompt\na\n```\n", "is a Markdown code block"),
    ("a.md", "| id | prompt |\n|---|---|\n| 1 | a |\n", "is a Markdown table"),
    ("a.txt", '// ours\n["a"]\n', "is JSON with comments"),
    ("a.txt", "{'prompt': 'a'}\n", "is Python's notation"),
    ("a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
    ("a.xlsx", b"PK\x03\x04\xff", "is a spreadsheet.* Export the sheet as CSV"),
    ("a.csv", b"PK\x03\x04\xff", "is a zip archive or a spreadsheet"),
    ("a.jsonl", gzip.compress(b"{}"), "is a gzip file"),
    ("a", b"PAR1\x15\xff", "is Parquet"),
    ("a", b"%PDF-1.7\n", "is a PDF"),
    ("a.bin", b"a\n\0\1", "NUL byte on line 2, so it is binary"),
    ("a.csv", "prompt\na\n".encode("utf-16"), "not UTF-8 text"),
]


@pytest.mark.parametrize(("name", "data", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_a_bad_file_is_refused_by_cause(read, name, data, message):
    with pytest.raises(ConfigError, match=message):
        read(name, data)


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdin")
def test_a_pipe_is_read_without_torch():
    code = (
        "import sys; from spec_plugins.prompts import read; print(read('/dev/stdin')[0].text, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], input="Name a river.\nb\n", capture_output=True, text=True)
    assert done.stdout == "Name a river. False\n"


def test_skip_and_limit_count_within_each_task():
    rows = [prompts.Prompt("", task, line) for line, task in enumerate("aaabab")]
    assert [prompt.line for prompt in prompts.select(rows, 1, 2)] == [1, 2, 5]
    with pytest.raises(ConfigError, match="leaves no prompts"):
        prompts.select(rows, 4, None)


def encoded(template, raw):
    """What the model gets for the second of two prompts, which has a system turn."""
    words, messages = tokenizer(), (prompts.Message("system", "be"), prompts.Message("user", "hi"))
    words.chat_template = template
    batch = [prompts.Prompt("a", "all", 1), prompts.Conversation("be\n\nhi", "all", 7, messages)]
    workload = Workload("m", Placement("auto", None, None, 0), raw, {"max_new_tokens": 1})
    return words.decode(workload.batch_arguments(tiny(), words, batch)["input_ids"][1])


def test_a_conversation_keeps_its_roles_where_there_is_a_template():
    template = (
        "{% for each in messages %}{{ each.role }}:{{ each.content }}.{% endfor %}{{ '?' * add_generation_prompt }}"
    )
    assert encoded(template, raw=False) == "system:be.user:hi.?"
    assert encoded(template, raw=True) == encoded(None, raw=False) == "be\n\nhi"


def test_a_template_that_refuses_a_conversation():
    template = "{{ raise_exception('No system role') if messages[0].role == 'system' else 'a' }}"
    with pytest.raises(ConfigError, match=r"^Line 7: The chat template of m refuses the prompt: No system role"):
        encoded(template, raw=False)
