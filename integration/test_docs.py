"""The manual's samples run, its commands parse, and its links lead somewhere. Tiny models stand in for those named."""

import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from gguf_files import CHAT, read, write
from helpers import save_with_tokenizer, tiny
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import spec_plugins
from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL, parser
from spec_plugins.config import EngineConfig
from spec_plugins.hf.gguf_names import parts
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import Conditions, ExecutionPlan, Feature, rules

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SHARDED = "tp_size"

pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """A page's Python, to run in a folder that has the files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(tiny(), "target")
    save_with_tokenizer(tiny(1), "draft")
    get_peft_model(tiny(), LoraConfig(target_modules=["q_proj"])).save_pretrained("my-adapter")
    Path("README.md").write_text("abc abc")
    metadata, tensors = read(*parts(CHAT))
    for name in ("model-Q4_K_M.gguf", "draft-Q8_0.gguf"):
        write(name, metadata, tensors)
    return lambda page: [
        block.replace(DEFAULT_MODEL, "./target").replace(DEFAULT_DRAFT, "./draft") for block in blocks(page, "python")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "plugins.md"])
def test_the_python_runs(page, samples):
    model = spec_plugins.enable(AutoModelForCausalLM.from_pretrained("target"))
    tokenizer = AutoTokenizer.from_pretrained("target")
    names = {"model": model, "inputs": tokenizer("abc abc", return_tensors="pt"), "draft": "./draft"}
    names |= {"spec_plugins": spec_plugins, "AutoModelForCausalLM": AutoModelForCausalLM}
    names |= {"pipe": pipeline("text-generation", model, tokenizer=tokenizer), "MyProcessor": type("Mine", (), {})}
    for sample in samples(page):
        if SHARDED not in sample:
            with spec_plugins.record() as runs:
                exec(sample, names)
            assert len(runs) >= sample.count(".generate")


@pytest.mark.long
def test_the_sharded_sample(samples):
    first, *others = samples("large-targets.md")
    (sample,) = (each for each in others if SHARDED in each)
    Path("script.py").write_text(f"{first}with spec_plugins.record() as runs:\n exec({sample!r})\nprint(runs)")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    done = subprocess.run([*command, "script.py"], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True)
    assert done.stdout.count(b"Speculation(") == 2, done.stderr.decode()


def test_the_plugin_tutorial(samples):
    plugin, test, drawing = samples("plugins.md")
    module = sys.modules["tutorial"] = types.ModuleType("tutorial")
    exec(plugin + test + drawing, vars(module))
    spec_plugins.register_plugin(module)
    try:
        module.test_conformance()
    finally:
        spec_plugins.unregister_plugin(sys.modules.pop("tutorial"))
    module.Example.propose = module.propose
    module.Example.next_logits = lambda self, tokens, draft: torch.zeros(4)
    spec_plugins.check(module.Example(), only="greedy")


def test_the_config_file(tmp_path):
    (tmp_path / "spec.toml").write_text(*blocks("options.md", "toml"))
    spec_plugins.enable(tiny(), spec_plugins.load_config(tmp_path / "spec.toml"))
    assert spec_plugins.load_config(tmp_path / "spec.toml")["model"] == DEFAULT_DRAFT


def test_the_commands_parse():
    text = "\n".join(path.read_text() for path in PAGES.values())
    variables = dict(re.findall(r"^`?([A-Z0-9_]+)=[\"'](.*)[\"']", text, re.MULTILINE))
    commands = re.findall(
        r"spec[-_]plugins ((?:generate|bench|list|check|calibrate|distill|serve|chat)\b[^`\n]*)", text
    )
    assert len(commands) > 15
    for command in commands:
        while "$" in command:
            command = re.sub(r"\$([A-Z0-9_]+)", lambda found: variables[found[1]], command)
        if command not in ("generate", "distill"):
            parser().parse_args(shlex.split(command))


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / (name or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_in_the_manual():
    text = "\n".join(path.read_text() for path in PAGES.values())
    assert [name for name in spec_plugins.__all__ if not re.search(rf"[`.]{name}\b|import .*\b{name}\b", text)] == []


def test_the_table_of_features_is_the_plans():
    rows = [["when", *(feature.value for feature in Feature)], ["---"] * (1 + len(Feature))]
    listed = rules(Conditions(traits=ModelTraits(tiny()), engine=EngineConfig(), model_kwargs={}), ExecutionPlan())
    rows += [[reason, *("no" if feature in disables else "" for feature in Feature)] for reason, disables, _ in listed]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    assert table in PAGES["features.md"].read_text(), f"Put this in docs/features.md:\n\n{table}"
