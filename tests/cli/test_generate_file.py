"""`generate --prompts`."""

import json

import pytest
from serving import save_chat_model

from spec_plugins.cli import main
from spec_plugins.cli.answer_file import AnswerFile
from spec_plugins.utils.terminal import printable

pytestmark = pytest.mark.slow

PROMPTS = ["one", "two, and longer", "thrée", "four", "five"]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def run(name, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")

    def run(*flags, out="out.jsonl"):
        files = ["--prompts", str(tmp_path / "prompts.txt"), "--out", str(tmp_path / out)]
        return main(["generate", "--model", name, "--max-new-tokens", "9", *files, *flags])

    return run


def test_each_answer_is_that_of_the_prompt_alone(run, name, tmp_path, capsys):
    assert run("--system", "Hi.", "--batch-size", "3") == 0
    assert "5/5" in capsys.readouterr().err
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["index"], row["prompt"], row["new_tokens"]) for row in rows] == [
        (*pair, 9) for pair in enumerate(PROMPTS)
    ]
    main(["generate", "--model", name, "--max-new-tokens", "9", "--system", "Hi.", PROMPTS[2]])
    assert capsys.readouterr().out == printable(rows[2]["text"]) + "\n"


def test_a_run_that_was_killed_goes_on_to_the_same_file(run, tmp_path, monkeypatch):
    sampling = "--temperature", "1", "--seed", "3"
    run(*sampling, out="whole.jsonl")
    whole = (tmp_path / "whole.jsonl").read_text()
    lines = whole.splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_text(lines[3] + lines[0] + lines[1][:30])
    add, added = AnswerFile.add, []
    monkeypatch.setattr(AnswerFile, "add", lambda file, index, answer: added.append(index) or add(file, index, answer))
    assert run(*sampling, "--batch-size", "2") == run(*sampling) == 0
    assert (sorted(added), (tmp_path / "out.jsonl").read_text()) == ([1, 2, 4], whole)


def test_a_file_with_anything_else_is_left_as_it_is(run, tmp_path, capsys):
    run()
    before = {out: (tmp_path / out).read_bytes() for out in ("out.jsonl", "prompts.txt")}
    for out, contents in before.items():
        assert run("--system", "Other.", out=out) == 2 and "line 1 is no answer" in capsys.readouterr().err
        assert (tmp_path / out).read_bytes() == contents


def test_a_prompt_that_does_not_fit_is_named_and_the_others_are_answered(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("spec_plugins.engine.standalone._free_memory", lambda traits: 2 * 2 * 8192)
    (tmp_path / "prompts.txt").write_text("a" * 40 + "\nb")
    assert run("--assistant", "none") == 2 and "Line 1 failed" in capsys.readouterr().err
    assert json.loads((tmp_path / "out.jsonl").read_text())["prompt"] == "b"
