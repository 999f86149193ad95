import io
import signal
import socket

import pytest
from serving import byte_tokenizer, save_chat_model

from spec_plugins import record
from spec_plugins.cli import main
from spec_plugins.cli.streaming import Printer
from spec_plugins.workload import Workload


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Returns each turn's prompt and figures, and the output."""
    name, prompts, arguments = save_chat_model(tmp_path / "model"), [], Workload.arguments

    def noting(self, *given):
        prompts.append(byte_tokenizer().decode((found := arguments(self, *given))["input_ids"][0]))
        return found

    def run(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with record() as runs:
            assert main(["chat", "--model", name, "--max-new-tokens", "6", *flags]) == 0
        return prompts[1::2], runs, capsys.readouterr()

    monkeypatch.setattr(Workload, "arguments", noting)
    run.name = name
    return run


def test_it_keeps_the_conversation_and_its_cache(chat):
    prompts, runs, output = chat(
        "one\n\ntwo\\\nlines\n/clear\nthree\n/exit\nnever\n", "--system", "be", "--show-drafts"
    )
    assert [prompts[0], prompts[2]] == ["s:be<end>u:one<end>a:", "s:be<end>u:three<end>a:"]
    assert prompts[1].startswith(prompts[0]) and prompts[1].endswith("<end>u:two\nlines<end>a:")
    assert [run.cached_tokens >= 13 for run in runs] == [False, True, False]
    assert output.err.count("runner, with drafts by ngram") == 1
    assert "prompt tokens cached" in output.err and "\x1b" not in output.out


def test_ctrl_c_stops_the_answer_and_keeps_it(chat, monkeypatch):
    add = Printer._add

    def interrupting(self, *arguments):
        add(self, *arguments)
        if len(self._seen) == 2 and not self._runs[0].cached_tokens:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Printer, "_add", interrupting)
    prompts, runs, _ = chat("one\ntwo\n")
    assert [run.new_tokens for run in runs] == [3, 6] and runs[1].cached_tokens >= 8
    assert len(prompts[1]) > len("u:one<end>a:<end>u:two<end>a:")


def test_a_full_context_drops_old_turns_and_a_turn_that_is_too_long_is_refused(chat):
    prompts, runs, output = chat(f"{'x' * 5000}\n{'a' * 2500}\n{'b' * 2500}\n", "--assistant", "none")
    assert len(runs) == 2 and "aaa" not in prompts[1]
    assert "The prompt has 5005 tokens" in output.err and "context is full" in output.err


def test_generate_takes_a_system_message(chat, capsys):
    flags = ["--model", chat.name, "--max-new-tokens", "6", "--system", "be"]
    assert main(["generate", "one", *flags]) == 0
    assert capsys.readouterr().out == chat("one", "--system", "be")[2].out
    assert main(["generate", "one", *flags, "--raw"]) == 2


def test_serve_refuses_before_it_loads_a_model(capsys, monkeypatch):
    def refusal(*flags):
        assert main(["serve", "--model", "./none", *flags]) == 2
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on 127.0.0.1" in refusal("--port", str(taken.getsockname()[1]))
    assert "verifies with 'coupled'" in refusal("--assistant", '{"verifier": "block"}')
    monkeypatch.setenv("SPEC_PLUGINS_API_KEY", "")
    assert "API key is empty" in refusal()
