"""Each client of docs/clients.md, set up and run by that page's own lines. A client that is not installed skips.

The agents get a model that follows a script, and each must edit a file. lm-eval gets a tiny one.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from chat_templates import TEMPLATES
from helpers import tiny
from serving import local_server, save_chat_model, server

from spec_plugins import load_tokenizer

PAGE = (Path(__file__).parents[1] / "docs" / "clients.md").read_text(encoding="utf-8")
BEFORE, AFTER = 'print("helo")\n', 'print("hello")\n'
# So that no client calls its maker.
OFFLINE = {
    **dict.fromkeys(["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"], "1"),
    **dict.fromkeys(["OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_AUTOUPDATE"], "1"),
    **{"AIDER_CHECK_UPDATE": "false", "AIDER_ANALYTICS": "false", "AIDER_SHOW_RELEASE_NOTES": "false"},
    **{"AIDER_YES_ALWAYS": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
}
AIDER_OFFLINE = '{"openai/local": {"max_input_tokens": 32768, "litellm_provider": "openai"}}'
CODEX_OFFLINE = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"


def blocks_of(client, url):
    section = PAGE.partition(f"\n## {client}\n")[2].partition("\n## ")[0].replace("http://127.0.0.1:8000", url)
    return re.findall(r"```\w+\n(.*?)```", section, re.S)


def run_client(client, url, folder, edit=str, timeout=300):
    """Run the page's command in `folder`/project, as `edit` changes it, with a home of its own. Return its output."""
    *settings, command = blocks_of(client, url)
    program = next(word for word in command.split() if "=" not in word)
    if not shutil.which(program):
        assert not os.environ.get("CI") or client in ("aider", "lm-eval"), f"{program} is missing"
        pytest.skip(f"{program} is not installed")
    home, project = folder / "home", folder / "project"
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    project.mkdir(exist_ok=True)
    (project / "hello.py").write_text(BEFORE)
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    (home / ".aider.model.metadata.json").write_text(AIDER_OFFLINE)
    if client == "Codex":
        (home / ".codex" / "config.toml").write_text(CODEX_OFFLINE + settings[0])
    elif settings:
        (project / "opencode.json").write_text(settings[0])
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **OFFLINE}
    options = {"cwd": project, "env": env, "stdin": subprocess.DEVNULL, "timeout": timeout, "text": True}
    done = subprocess.run(
        edit(command.strip()), shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def steps_of(client, path):
    """Return the calls that read the file, and then edit it."""
    return {
        "Codex": [
            ("exec_command", {"cmd": "cat hello.py"}),
            ("exec_command", {"cmd": "sed -i s/helo/hello/ hello.py"}),
        ],
        "Claude Code": [
            ("Read", {"file_path": path}),
            ("Edit", {"file_path": path, "old_string": "helo", "new_string": "hello"}),
        ],
        "opencode": [
            ("read", {"filePath": path}),
            ("edit", {"filePath": path, "oldString": "helo", "newString": "hello"}),
        ],
    }[client]


@pytest.fixture(scope="module")
def scripted():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = TEMPLATES["hermes"].replace("<|eos|>", tokenizer.eos_token)
    model = tiny(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=32768)
    with local_server(model, tokenizer, {"drafter": "ngram", "draft_tokens": 8}, name="local") as running:
        yield running


@pytest.mark.parametrize("client", ["Codex", "Claude Code", "opencode"])
def test_an_agent_reads_a_file_and_edits_it(client, scripted, tmp_path):
    path = tmp_path / "project" / "hello.py"
    steps = steps_of(client, str(path))

    def reply(prompt):
        step = prompt.count("<|tool|>")
        if step >= len(steps) or not prompt.startswith("Tools:"):
            return "All is mended."
        name, arguments = steps[step]
        call = json.dumps({"name": name, "arguments": arguments})
        return f"<think>\nStep {step}.\n</think>\n\n\n<tool_call>\n{call}\n</tool_call>"

    scripted.puppet.reply = reply
    scripted.puppet.prompts.clear()
    printed = run_client(client, scripted.url, tmp_path)
    assert path.read_text() == AFTER and "All is mended." in printed, printed
    first, second, third = (prompt for prompt in scripted.puppet.prompts if prompt.startswith("Tools:"))
    # Each prompt goes on from the one before and its answer, so the prefix cache has all of that.
    assert second.startswith(first + reply(first))
    assert third.startswith(second + reply(second).partition("arguments")[0])  # Claude Code adds a default to them
    assert BEFORE.strip() in second


@pytest.mark.long
def test_aider_edits_a_file(scripted, tmp_path):
    scripted.puppet.reply = f"hello.py\n```\n{AFTER}```\n"
    printed = run_client("aider", scripted.url, tmp_path)
    assert (tmp_path / "project" / "hello.py").read_text() == AFTER, printed


@pytest.mark.long
def test_lm_eval_gives_the_scores_of_its_own_back_end(tmp_path):
    name = save_chat_model(tmp_path / "model")
    tasks = tmp_path / "project" / "tasks"
    tasks.mkdir(parents=True)
    cities = {
        "Norway": "Oslo",
        "Peru": "Lima",
        "Italy": "Rome",
        "Kenya": "Nairobi",
        "Austria": "Wien",
        "Cuba": "La Habana",
    }
    rows = [{"land": land, "choices": list(cities.values()), "label": label} for label, land in enumerate(cities)]
    (tasks / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "capitals", "dataset_path": "json", "dataset_kwargs": {"data_files": "tasks/capitals.jsonl"}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "The capital of {{land}} is"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    (tasks / "capitals.yaml").write_text(json.dumps(task))

    def scores(out, back_end=r"\g<0>"):
        def edit(command):
            return re.sub(
                r"local-completions --model_args \S+", back_end, f"{command} --log_samples --output_path {out}"
            )

        run_client("lm-eval", live.url, tmp_path, edit)
        (samples,) = (tmp_path / "project" / out).rglob("samples_*.jsonl")
        return [float(score) for line in samples.open() for score, _ in json.loads(line)["filtered_resps"]]

    with server(name, "--served-model-name", "local") as live:
        served = scores("served")
    own = scores("own", f"hf --device cpu --model_args pretrained={name}")
    assert len(served) == 36 and served == pytest.approx(own, abs=1e-3)
