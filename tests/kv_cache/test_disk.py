"""The prefix cache over a restart."""

import os
import stat
from contextlib import closing

import pytest
import torch
from helpers import tiny
from native_families import build

from spec_plugins.engine.builder import Resources
from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.errors import ConfigError
from spec_plugins.kv_cache.disk import DiskCache

pytestmark = pytest.mark.slow

PROMPT = [1 + index * index % 37 for index in range(90)]
OTHER = [1 + index * 7 % 31 for index in range(90)]


def run_anew(model, folder, prompts=(PROMPT,), max_bytes=1 << 30, scope="someone", **engine):
    """Start an engine as a new process would. Return the last prompt's cached tokens, and its output's logits."""
    assistant = {"draft_tokens": 0, "engine": {"prefix_cache": True, **engine}}
    with (
        closing(DiskCache(folder, max_bytes)) as disk,
        standalone_engine(model, assistant, 1, 256, Resources(disk=disk), 8) as (running, make_request),
    ):
        for prompt in prompts:
            request = make_request(prompt, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
            request.scope = scope
            running.add(request)
            while running.has_unfinished_requests:
                running.step()
    return request.usage.num_cached, torch.stack([output.logits for output in request.outputs])


def blocks(folder):
    return sorted(folder.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Gemma 3", "Qwen3.5"])
def test_a_stored_prompt_gives_the_same_bits_after_a_restart(name, tmp_path):
    cold, warm = (run_anew(build(name), tmp_path) for _ in range(2))
    assert (cold[0], warm[0]) == (0, 80) and torch.equal(cold[1], warm[1])


def test_contiguous_rows_are_stored_too(tmp_path):
    cold, warm = (run_anew(build("Gemma 3"), tmp_path, fused=False) for _ in range(2))
    assert (cold[0], warm[0]) == (0, 80)
    torch.testing.assert_close(cold[1], warm[1], atol=1e-4, rtol=1e-4)
    with pytest.raises(ConfigError, match="only the native runner"):
        run_anew(build("Qwen3.5"), tmp_path, fused=False)


def test_nothing_matches_for_other_weights_settings_code_or_scopes(tmp_path, monkeypatch):
    run_anew(tiny(), tmp_path)
    nudged = tiny()
    nudged.model.layers[0].mlp.up_proj.weight.data[3, 5] *= 1.001
    assert run_anew(nudged, tmp_path)[0] == run_anew(tiny(rms_norm_eps=1e-3), tmp_path)[0] == 0
    assert run_anew(tiny(), tmp_path, scope="another")[0] == run_anew(tiny(), tmp_path, fused=False)[0] == 0
    assert run_anew(tiny(), tmp_path)[0] == 80
    monkeypatch.setattr("spec_plugins.target.reuse.files.source_digest", lambda *packages: "other kernels")
    assert run_anew(tiny(), tmp_path)[0] == 0


@pytest.mark.parametrize("damage", ["a bit", "its end", "another's contents", "gone"])
def test_a_damaged_file_is_a_miss_and_is_written_anew(damage, tmp_path):
    _, expected = run_anew(tiny(), tmp_path)
    first, _, third, *_ = blocks(tmp_path)
    data = third.read_bytes()
    third.unlink()
    if damage != "gone":
        damaged = {"a bit": data[:-1] + bytes([data[-1] ^ 1]), "its end": data[:99]}
        third.write_bytes(damaged.get(damage) or first.read_bytes())
    for num_cached in (32, 80):
        found = run_anew(tiny(), tmp_path)
        assert found[0] == num_cached and torch.equal(found[1], expected)


def test_the_folder_keeps_to_its_size_and_keeps_the_start_of_the_latest_prompt(tmp_path):
    limit = 3 * (8192 + 8192)  # three blocks, each with the allowance for its header
    (tmp_path / "notes.kv").write_text("mine")
    for prompts, num_cached in (([OTHER, PROMPT], 0), ([PROMPT], 48), ([OTHER], 0)):
        assert run_anew(tiny(), tmp_path, prompts, limit)[0] == num_cached
        assert 0 < sum(path.stat().st_size for path in blocks(tmp_path)) <= limit
    assert (tmp_path / "notes.kv").read_text() == "mine"


@pytest.mark.skipif(os.name != "posix", reason="the permissions are POSIX's")
def test_only_the_owner_can_read_it_and_only_one_process_has_it(tmp_path):
    (tmp_path / "kv-blocks").mkdir(0o755)
    run_anew(tiny(), tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in blocks(tmp_path)} == {0o600}
    assert stat.S_IMODE((tmp_path / "kv-blocks").stat().st_mode) == 0o700
    with closing(DiskCache(tmp_path, 1)), pytest.raises(ConfigError, match="Another process"):
        DiskCache(tmp_path, 1)


def test_a_full_disk_fails_no_request(tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError(28, "No space left on device")

    _, expected = run_anew(tiny(), tmp_path / "roomy")
    monkeypatch.setattr("spec_plugins.kv_cache.disk.files.replace", refuse)
    assert torch.equal(run_anew(tiny(), tmp_path / "full", [OTHER, PROMPT])[1], expected)
    assert caplog.text.count("No space left") == 1


@pytest.mark.parametrize(("name", "fused"), [("Llama", True), ("Gemma 3", True), ("Qwen3.5", True), ("Qwen3.5", False)])
def test_a_retry_goes_on_where_an_aborted_prefill_stopped(name, fused):
    assistant = {"draft_tokens": 0, "engine": {"prefix_cache": True, "fused": fused}}
    with standalone_engine(build(name), assistant, 2, 256, prefill_chunk=8) as (engine, make_request):
        aborted, retry = (make_request(PROMPT, max_new_tokens=1) for _ in range(2))
        aborted.scope = retry.scope = "someone"
        engine.add(make_request([1, 2, 3], max_new_tokens=1))
        engine.add(aborted)
        engine.step()
        engine.step()
        engine.abort(aborted)
        engine.add(retry)
        while engine.has_unfinished_requests:
            engine.step()
    assert retry.usage.num_cached == 48


def test_a_hit_is_not_cut_to_the_size_of_the_prefix_cache_in_memory(tmp_path):
    assert [run_anew(tiny(), tmp_path, prefix_cache=2 * 8192)[0] for _ in range(2)] == [0, 80]


def test_a_hybrids_latest_prompt_stays_though_its_start_was_stored_long_ago(tmp_path):
    run_anew(build("Qwen3.5"), tmp_path, [PROMPT, OTHER])
    limit = sum(path.stat().st_size for path in blocks(tmp_path)) * 3 // 2
    latest = PROMPT[:48] + OTHER[:42]
    assert [run_anew(build("Qwen3.5"), tmp_path, [latest], limit)[0] for _ in range(2)] == [0, 80]


@pytest.mark.parametrize("fused", [True, False])
def test_a_prompt_that_waits_for_memory_is_read_from_the_disk_once(fused, tmp_path, monkeypatch):
    run_anew(tiny(), tmp_path, scope=None, fused=fused)
    load, loaded = DiskCache.load, []
    monkeypatch.setattr(DiskCache, "load", lambda disk, names: loaded.extend(names) or load(disk, names))
    assistant = {"draft_tokens": 0, "engine": {"prefix_cache": True, "fused": fused}}
    with closing(DiskCache(tmp_path, 1 << 30)) as disk:
        options = {"resources": Resources(disk=disk), "kv_cache_bytes": 11 * 8192}
        with standalone_engine(tiny(), assistant, 2, 256, **options) as (engine, make_request):
            engine.add(make_request(OTHER, max_new_tokens=30))
            engine.step()
            engine.add(waiting := make_request(PROMPT, max_new_tokens=1))
            while engine.has_unfinished_requests:
                engine.step()
    assert (waiting.usage.num_cached, len(loaded)) == (80, 5)
