import json

import pytest
from gguf_files import CHAT, FOLDER, write
from gguf_files.vocabularies import KINDS, TEXTS, metadata_of

from spec_plugins import ConfigError, load_tokenizer
from spec_plugins.cli import main

RECORDED = json.loads((FOLDER / "vocabularies.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("kind", KINDS)
def test_token_ids_are_those_of_llama_cpp(kind, tmp_path):
    tokenizer = load_tokenizer(write(tmp_path / "vocab.gguf", metadata_of(kind, RECORDED)))
    assert [tokenizer.encode(text) for text in TEXTS] == RECORDED["ids"][kind]
    for text in TEXTS[:-1]:  # the last has control tokens
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert "<think>" in tokenizer.decode(tokenizer.encode(TEXTS[-1]), skip_special_tokens=True)


@pytest.mark.parametrize("setting", ["pre", "model"])
def test_an_unknown_kind_is_refused(setting, tmp_path):
    metadata = metadata_of("gpt-2", RECORDED) | {f"tokenizer.ggml.{setting}": "new"}
    with pytest.raises(ConfigError, match=r"'new'.*own repository"):
        load_tokenizer(write(tmp_path / "vocab.gguf", metadata))


def test_the_chat_template_comes_from_the_file():
    text = load_tokenizer(CHAT).apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert text == "<|im_start|>user\nHi<|im_end|>\n"


def test_the_command_takes_a_file_as_target_and_as_draft(capsys):
    answers = []
    for assistant in ('{"draft_tokens": 0}', str(CHAT)):
        assert not main(["generate", "--model", str(CHAT), "--assistant", assistant, "--max-new-tokens", "12", "Hi"])
        answers.append(capsys.readouterr().out)
    assert answers[0].strip() and answers[0] == answers[1]
