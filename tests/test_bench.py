import json

import pytest

from spec_plugins import ConfigError
from spec_plugins.bench import prompts
from spec_plugins.bench.report import render
from spec_plugins.bench.results import Results, Run
from spec_plugins.cli import main

ROWS = [
    {"prompt": "def café():\n    pass\u2028"},
    {"category": "writing", "turns": ["first", "second"]},
    {"category": "qa", "turns": ["who?"]},
    {"category": "math", "turns": ["sum"]},
]
JSON_LINES = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    def read(name, text):
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        return [(prompt.text, prompt.task) for prompt in prompts.read(tmp_path / name)]

    expected = [(ROWS[0]["prompt"], "all"), ("first", "chat"), ("who?", "qa"), ("sum", "chat")]
    assert read("a.jsonl", JSON_LINES) == read("renamed.txt", JSON_LINES) == expected
    assert read("a.txt", "\nmañana \n\n{braces} too\n") == [("mañana", "all"), ("{braces} too", "all")]


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n", "no prompts"), ('{"prompt": "a"}\n{"prompt": ', "line 2"), ('{"text": "a"}', "line 1.*'prompt'")],
)
def test_a_bad_prompt_file(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=message):
        prompts.read(tmp_path / "a.jsonl")


def test_skip_and_limit_count_within_each_task():
    rows = [prompts.Prompt("", task, line) for line, task in enumerate("aaabab")]
    assert [prompt.line for prompt in prompts.select(rows, 1, 2)] == [1, 2, 5]
    with pytest.raises(ConfigError, match="leaves no prompts"):
        prompts.select(rows, 4, None)


def test_the_reports_arithmetic():
    def run(method, task, tokens, seconds, passes, drafted=None, accepted=None):
        return Run(method, task, 1, 0, 5, tokens, seconds, len(tokens) - 1, seconds - 1, passes, drafted, accepted)

    setting = {"model": "m", "dtype": "d", "device": "c", "generation": {"do_sample": False, "max_new_tokens": 4}}
    runs = [
        run("plain generate", "a", [1, 2, 3, 4], 5, 4),
        run("ours", "a", [1, 2, 3, 4], 2, 2, 2, 2),
        run("plain generate", "b", [1, 2, 3, 4], 5, 4),
        run("ours", "b", [1, 2, 3, 9], 3, 3, 2, 1),
    ]
    text = render(Results(setting, {"plain generate": 100_000_000, "ours": 110_000_000}, runs))
    assert [" ".join(line.split()) for line in text.splitlines() if line.startswith("ours")] == [
        "ours 1.60 2.00x 2.67x 1.60 75% 110 (+10.0%) 1/2",
        "ours 2.50x 1.67x",
    ]


def test_bench_runs_every_method(folder, tmp_path, capsys):
    flags = ["--assistant", folder, "--assistant", "ngram", "--max-new-tokens", "12", "--no-memory"]
    assert main(["bench", "--model", folder, *flags, "--json", str(tmp_path / "out.json")]) == 0
    assert capsys.readouterr().out.count(" 4/4") == 6
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["format"] == 1
    passes = {run["method"]: run["target_passes"] for run in saved["runs"]}
    assert passes["plain generate"] == passes["ours, no drafter"] == 12
    assert passes[f"ours, {folder}"] < 12
    assert passes["transformers assistant_model"] < 12


def test_bench_in_batches(folder, tmp_path, capsys):
    flags = ["--assistant", "self", "--max-new-tokens", "12", "--no-memory", "--batch-size", "3"]
    assert main(["bench", "--model", folder, *flags, "--json", str(tmp_path / "out.json")]) == 0
    printed = capsys.readouterr()
    assert printed.out.count(" 2/2") == 3
    assert "they do not take batches" in printed.err
    assert [len(run["tokens"]) for run in json.loads((tmp_path / "out.json").read_text())["runs"]] == [36] * 3 + [
        12
    ] * 3
