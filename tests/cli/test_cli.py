import io
import re
import subprocess
import sys

import pytest
from families import seq2seq
from helpers import save_with_tokenizer, tiny

from spec_plugins.cli import main
from spec_plugins.kernels import native


@pytest.fixture
def run(folder, capsys):
    def run(*flags, prompt="abc abc", model=folder, status=0):
        assert main(["generate", prompt, "--model", model, "--max-new-tokens", "20", *flags]) == status
        out, err = capsys.readouterr()
        return out, err.splitlines()[-1]

    return run


@pytest.mark.parametrize("command", [[], ["generate"], ["bench"], ["list"]])
def test_help_does_not_import_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "spec_plugins", *command, "--help"], capture_output=True, text=True
    )
    assert done.stdout.startswith("usage: spec-plugins")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers"}


def test_generate_prints_plain_decodings_text_and_a_line_of_stats(run, folder):
    text, stats = run("--assistant", "none")
    assert stats.startswith("20 tokens in")
    for flags in ([], ["--assistant", "self"], ["--assistant", folder], ["--temperature", "0"]):
        out, stats = run(*flags)
        assert out == text
        assert "tokens per target pass" in stats


@pytest.mark.skipif(native.cpu() is None, reason="the native runner does not run on this machine")
def test_generate_first_says_which_runner_and_drafters_it_took(folder, tmp_path, capsys):
    def notices(model):
        assert main(["generate", "abc", "--model", model, "--max-new-tokens", "3"]) == 0
        return capsys.readouterr().err

    assert "Decoding on the native runner, with drafts by ngram, recycle.\n" in notices(folder)
    slow = notices(save_with_tokenizer(tiny(family="olmo2"), tmp_path))
    assert re.search("Decoding on the eager runner.* Olmo2ForCausalLM is not one of the families", slow)


def test_standard_input_is_read_as_a_file_is(run, monkeypatch):
    def piped(data, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        return run(prompt="-", status=status)

    assert piped("\ufeffabé\r\nabc".encode())[0] == run(prompt="abé\nabc")[0]
    assert "not valid UTF-8" in piped("abé abc".encode("latin-1"), status=2)[1]


def test_an_encoder_decoder_that_asks_for_beams_and_whose_input_fills_its_context(run, tmp_path):
    model = seq2seq("bart")
    model.generation_config.update(num_beams=4, num_return_sequences=2)
    prompt = "a" * model.config.max_position_embeddings
    assert run(prompt=prompt, model=save_with_tokenizer(model, tmp_path))[1].startswith("20 tokens in")


def test_sampling_flags(run):
    flags = ["--temperature", "1.5", "--top-p", "0.9", "--seed"]
    assert run(*flags, "1")[0] == run(*flags, "1")[0] != run(*flags, "2")[0]
    assert run("--top-k", "1")[0] == run()[0]


def test_flags_win_over_the_config_file(run, tmp_path):
    (tmp_path / "a.toml").write_text('drafter = "self"\nbits = 4\ndraft_tokens = 0\n')
    config = ["--config", str(tmp_path / "a.toml")]
    assert "0 of 0 drafts" in run(*config)[1]
    assert "0 of 0 drafts" in run(*config, "--assistant", "ngram")[1]
    assert "0 of 0 drafts" not in run(*config, "--draft-tokens", "auto")[1]


def test_the_assistant_as_json(run):
    assert "0 of 0 drafts" in run("--assistant", '{"drafter": "self", "draft_tokens": 0}')[1]
    assert run("--assistant", '["ngram", "self"]')[0] == run("--assistant", "none")[0]


def test_show_drafts(run, folder, capsys, monkeypatch):
    answer = run("--assistant", "none")[0][:-1]
    command = ["generate", "abc abc", "--model", folder, "--max-new-tokens", "20", "--show-drafts"]
    command += ["--assistant", folder, "--draft-tokens", "2"]  # the target itself, so every draft is kept
    monkeypatch.setenv("TERM", "xterm")

    def shown(is_terminal, no_color):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
        monkeypatch.setenv("NO_COLOR", no_color)
        assert main(command) == 0
        return capsys.readouterr()

    piped, bare, coloured = shown(False, ""), shown(True, "1").out, shown(True, "").out
    assert piped.out == answer + "\n"
    assert bare in piped.err
    assert "\x1b" not in bare + piped.err
    assert re.findall(r"\[(\w):", bare) == ["p", *"b" * 6, "p"]
    assert re.sub(r"\[\w:([^]]*)]", r"\1", bare) == re.sub("\x1b.*?m", "", coloured) == answer + "\n"
    assert coloured.count("\x1b[32m") == 12


def test_the_models_saved_toggle_is_the_default(run, model, tmp_path):
    model.generation_config.assistant = {"drafter": "self", "draft_tokens": 0}
    assert "0 of 0 drafts" in run(model=save_with_tokenizer(model, tmp_path))[1]


def test_a_model_that_is_not_served(run, tmp_path):
    folder = save_with_tokenizer(tiny(family="rwkv"), tmp_path)
    assert run(model=folder)[1].endswith("plain decoding")
    assert "--assistant none" in run("--assistant", "ngram", model=folder, status=2)[1]


def test_damaged_weights(run, tmp_path):
    folder = save_with_tokenizer(tiny(), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load the model" in run(model=folder, status=2)[1]


def test_model_output_cannot_drive_the_terminal(run, tmp_path):
    model = tiny()
    model.generation_config.suppress_tokens = [token for token in range(48) if token != 44]
    assert run(model=save_with_tokenizer(model, tmp_path))[0] == r"\x1b" * 20 + "\n"


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        (["--assistant", "ngrma"], {"model": "never/loaded"}, "Unknown drafter 'ngrma'"),
        (["--assistant", "{drafter: self}"], {}, "not valid JSON"),
        (["--draft-tokens", "-1"], {}, "from 0 to 128"),
        (["--verifier", "greedy", "--do-sample"], {}, "cannot sample"),
        (["--config", "missing.toml"], {}, "Cannot read missing.toml"),
        (["--device", "abacus"], {}, "Cannot use the device 'abacus'"),
        ([], {"model": "./missing"}, "no such folder"),
        ([], {"prompt": "caf\udce9"}, "not valid UTF-8"),
        ([], {"prompt": " "}, "prompt is empty"),
        ([], {"prompt": "a" * 600}, "600 tokens"),
    ],
)
def test_errors_are_one_line(run, flags, keys, message):
    out, err = run(*flags, **keys, status=2)
    assert out == ""
    assert err.startswith("spec-plugins: ")
    assert message in err
