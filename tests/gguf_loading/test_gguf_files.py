"""Finding a GGUF file, and what a cut or damaged one gets."""

import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from gguf_files import CHAT, FOLDER, read, write
from helpers import tokens

from spec_plugins import ConfigError, enable, load_model, load_tokenizer
from spec_plugins.gguf.header import Header
from spec_plugins.hf import checkpoints, gguf_names

LLAMA = FOLDER / "llama.gguf"


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    whole, path = LLAMA.read_bytes(), tmp_path / "cut.gguf"
    for size in [*range(4, 40), *range(40, len(whole) - 32, 97)]:
        path.write_bytes(whole[:size])
        with pytest.raises(ConfigError, match=r"cut\.gguf': it is cut short"):
            load_model(path)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"<!DOCTYPE html>"])
def test_what_a_failed_download_leaves(content, tmp_path):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ConfigError, match="not a GGUF file"):
        load_model(tmp_path / "model.gguf")


def test_a_damaged_header_is_refused_or_runs(tmp_path):
    whole, rng, refused = LLAMA.read_bytes(), random.Random(0), 0
    header_bytes = min(entry.start for entry in Header(LLAMA).tensors.values())
    for case in range(200):
        damaged = bytearray(whole)
        damaged[rng.randrange(header_bytes)] = rng.choice([0, 1, 2, 64, 128, 255])
        (path := tmp_path / f"{case}.gguf").write_bytes(damaged)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = load_model(path)
        except ConfigError as error:
            assert str(error).startswith(f"Cannot load '{path}': ")
            refused += 1
        else:
            assert model(torch.tensor([[1, 2]])).logits.shape[1] == 2
    assert 100 < refused < 200


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "its architecture is 'mamba', and these load: gemma2"),
        ({"llama.block_count": 2**31}, {}, "says that it has 2147483648 layers"),
        ({"llama.block_count": 1}, {}, "no use for its tensor 'blk.1."),
        (
            {"llama.feed_forward_length": 2**30},
            {},
            r"ffn_gate.weight has the shape \[32, 32\], and its metadata implies",
        ),
        ({"llama.embedding_length": "wide"}, {}, "describes no model that can be built"),
        ({"llama.context_length": None}, {}, "lacks 'llama.context_length'"),
        ({"llama.attention.causal": False}, {}, "embeds text"),
        ({"split.count": 2}, {}, "part of a split model"),
        ({}, {"blk.1.attn_v.weight": None}, "lacks the tensor 'blk.1.attn_v.weight'"),
        ({}, {"rope_freqs.weight": ("F32", np.linspace(8, 1, 8, dtype="f"))}, "another way than Llama 3"),
    ],
)
def test_a_file_that_describes_no_known_model(metadata, tensors, cause, tmp_path):
    changed = (own | changes for own, changes in zip(read(LLAMA), (metadata, tensors), strict=True))
    path = write(tmp_path / "model.gguf", *({k: v for k, v in table.items() if v is not None} for table in changed))
    with pytest.raises(ConfigError, match=cause):
        load_model(path)


def test_a_missing_file_or_part_is_named(tmp_path):
    with pytest.raises(ConfigError, match="no such file"):
        load_tokenizer(tmp_path / "none.gguf")
    with pytest.raises(ConfigError, match=r"its part 'chat-Q4_K_M-00002-of-00002\.gguf' is missing"):
        load_model(shutil.copy(CHAT, tmp_path))


def test_a_digest_covers_every_part(tmp_path):
    first, second = (shutil.copy(part, tmp_path) for part in gguf_names.parts(CHAT))
    assert checkpoints.digest(first) == checkpoints.digest(str(CHAT))
    with open(second, "ab") as file:
        file.write(b"more")
    assert checkpoints.digest(first) != checkpoints.digest(str(CHAT))


def test_a_quantization_is_picked_from_the_hubs_list(monkeypatch):
    files = ["README.md", "mmproj-F16.gguf", "m-BF16.gguf", "m.f16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"]
    files += ["mtp-Q8_0.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"]
    fetched = []
    monkeypatch.setattr(gguf_names.hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(gguf_names.hub, "hf_hub_download", lambda _, file: fetched.append(file) or file)
    for quant in ("q4_k_m", "UD-Q4_K_M", "F16", "m-BF16.gguf", "Q8_0"):
        gguf_names.locate(f"someone/m-GGUF:{quant}")
    assert fetched == [files[index] for index in (5, 4, 3, 2, 8, 7)]
    with pytest.raises(ConfigError, match="The repository has 'BF16', 'Q4_K_M', 'Q8_0', 'f16'"):
        load_model("someone/m-GGUF:Q4_K")


def test_a_downloaded_file_loads_without_the_hub(tmp_path):
    repository = tmp_path / "models--someone--chat-GGUF"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for index, part in enumerate(gguf_names.parts(CHAT)):  # the cache links each name to a file named by its hash
        (snapshot / part.name).symlink_to(shutil.copy(part, repository / str(index)))
    model = load_model("someone/chat-GGUF:Q4_K_M", cache_dir=tmp_path)
    assert tokens(enable(model)) == tokens(enable(load_model(CHAT)))
    with pytest.raises(ConfigError, match=r"Cannot download the model 'someone/other:Q4_0'.*offline"):
        load_model("someone/other:Q4_0", cache_dir=tmp_path)
