"""`load_model` finds a model wherever `from_pretrained` would."""

import pytest
import torch
import transformers
from families import seq2seq
from helpers import PROMPT, tiny
from peft import LoraConfig, get_peft_model

from spec_plugins import ConfigError, load_model

COMMIT = "1" * 40


def cached(cache, name, model):
    """Lays `model` out as the hub's cache holds the revision `v2` of the repository `name`."""
    repository = cache / f"models--{name.replace('/', '--')}"
    model.save_pretrained(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(COMMIT)


def same_logits(first, second):
    return torch.equal(first(PROMPT).logits, second(PROMPT).logits)


def test_a_subfolder_has_its_own_kind_of_model(tmp_path):
    tiny().save_pretrained(tmp_path)
    seq2seq("t5").save_pretrained(tmp_path / "draft")
    assert type(load_model(tmp_path, subfolder="draft")).__name__ == "T5ForConditionalGeneration"


@pytest.mark.parametrize("revision", ["v2", COMMIT])
def test_a_pinned_revision_in_another_cache(tmp_path, revision):
    cached(tmp_path, "someone/draft", tiny(1))
    assert same_logits(load_model("someone/draft", revision=revision, cache_dir=tmp_path), tiny(1))
    with pytest.raises(ConfigError, match="Cannot load"):
        load_model("someone/draft", cache_dir=tmp_path)


def test_an_adapter_that_is_pinned_or_in_a_subfolder(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    adapted = get_peft_model(load_model(tmp_path / "base"), LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapters" / "chat")
    cached(tmp_path, "someone/adapter", adapted)
    assert not same_logits(adapted, tiny())
    assert same_logits(load_model(tmp_path / "adapters", subfolder="chat"), adapted)
    assert same_logits(load_model("someone/adapter", revision="v2", cache_dir=tmp_path), adapted)


def test_the_token_reaches_every_read_of_the_config(folder, monkeypatch):
    tokens, read = [], transformers.AutoConfig.from_pretrained
    monkeypatch.setattr(
        transformers.AutoConfig, "from_pretrained", lambda *a, **k: tokens.append(k.get("token")) or read(*a, **k)
    )
    load_model(folder, token="secret")
    assert set(tokens) == {"secret"}


def test_a_given_config_stands_in_for_a_missing_one(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    assert same_logits(load_model(tmp_path, config=tiny().config), tiny())


def test_remote_code_is_refused_by_name(folder):
    assert same_logits(load_model(folder, trust_remote_code=False), tiny())
    with pytest.raises(ConfigError, match="no remote code"):
        load_model(folder, trust_remote_code=True)
