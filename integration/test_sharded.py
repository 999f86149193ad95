"""A target sharded by tensor over two gloo processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import save_with_tokenizer, tiny, tokens

from spec_plugins import enable
from spec_plugins.cli import main

HERE = Path(__file__).parent
ENV = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
ENV["PYTHONPATH"] = os.pathsep.join([str(HERE.parent / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    address = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", *address, *arguments]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def folder(tmp_path):
    return Path(save_with_tokenizer(tiny(), tmp_path))


def test_the_ranks_agree(folder):
    torchrun(HERE / "sharded_job.py", folder, "agree")
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    for key in ("sampled", "passes", "plain", "fallback", "common", "timed", "refused", "afterwards"):
        assert first[key] == second[key], key
    assert first["sampled"] != first["afterwards"] == tokens(enable(tiny()))
    assert 9 + 2 < len(first["timed"]) < 9 + 24
    assert first["broadcasts"] == first["passes"] - 1 < 23  # one for each round, beside those of a call with none
    assert first["streamed"] == [[first["sampled"][:9]], *([token] for token in first["sampled"][9:]), "end"]
    assert second["streamed"] == ["end"]
    assert first["early"].startswith("ValueError") and "Rank 0 stopped with ValueError" in second["early"]
    assert first["raised"].startswith("ZeroDivisionError")
    assert "Rank 0 stopped with ZeroDivisionError" in second["raised"]
    causes = ["several devices or processes", "cannot be sharded", "guidance_scale", "no such folder"]
    assert [cause in error for cause, error in zip(causes, first["refused"], strict=True)] == [True] * 4


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_the_other_gets_an_error(folder, victim):
    """Started by hand, since torchrun would stop the survivor itself."""
    shared = {**ENV, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, HERE / "sharded_job.py", folder, str(victim)]
    ranks = [subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(timeout=120) for process in ranks] == [9 * (rank == victim) for rank in (0, 1)]
    finally:
        for process in ranks:
            process.kill()
    assert "Error" in json.loads((folder / f"{1 - victim}.json").read_text())["raised"]


def test_the_command(folder, capsys):
    job = ["generate", "abc abc", "--model", str(folder), "--max-new-tokens", "12"]
    # Gloo aborts only now and then while Python shuts down. This does so every time.
    launcher = "import atexit, os, runpy; atexit.register(os.abort); runpy.run_module('spec_plugins', {}, '__main__')"
    done = torchrun("--no-python", sys.executable, "-c", launcher, *job)
    assert main([*job, "--assistant", "none"]) == 0
    assert done.stdout == capsys.readouterr().out
    assert done.stderr.count("tokens per target pass") == 1


@pytest.mark.long
def test_the_benchmark(folder):
    (folder / "prompts.txt").write_text("abc abc\nbca bca\n")
    files = ["--model", folder, "--prompts", folder / "prompts.txt", "--json", folder / "results.json"]
    done = torchrun("-m", "spec_plugins", "bench", *files, "--max-new-tokens", "8", "--baselines", "no_drafter")
    assert done.stdout.count("plain generate") == 1
    assert done.stdout.count("2/2") == 3
    results = json.loads((folder / "results.json").read_text())
    assert results["setting"]["processes"] == 2
    assert len(results["experiments"][0]["runs"]) == 6


def test_distill_shares_its_answers_and_steps_among_the_processes(folder):
    (folder / "prompts.txt").write_text("\n".join("abc"[index % 3] * index for index in range(1, 7)))
    job = ["distill", "--model", folder, "--head", "eagle3", "--prompts", folder / "prompts.txt", "--minutes", "1e3"]
    done = torchrun("-m", "spec_plugins", *job, "--out", folder / "out", "--max-new-tokens", "8", "--batch-size", "2")
    assert done.stdout.count("Trained for 6 steps on 40 answers") == 1  # 12 epochs of one batch
    assert tokens(enable(tiny()), str(folder / "out")) == tokens(enable(tiny()))
