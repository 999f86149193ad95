"""Plugins are found through real package metadata on `sys.path`."""

import ast
import sys
from pathlib import Path

import pytest
from helpers import Scripted, generate, tokens

import spec_plugins
from spec_plugins import ConfigError, PluginError, hookimpl
from spec_plugins.cli import main
from spec_plugins.plugins import registry

ROOT = Path(__file__).parents[2]
PLUGIN = """
from spec_plugins import Drafter, DraftState, hookimpl

class Ones(Drafter, DraftState):
    def start(self, call): return self
    def propose(self, request): return [1, 1]

@hookimpl
def register_drafters(register):
    register({name!r}, Ones)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registry", None)

    def install(package, source):
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[spec_plugins]\nplugin = {package}\n")
        (tmp_path / f"{package}.py").write_text(source)
        sys.modules.pop(package, None)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_plugins_load_even_with_the_same_entry_point_name(install, model, capsys):
    install("first", PLUGIN.format(name="one"))
    install("second", PLUGIN.format(name="two"))
    assert tokens(model, "one") == tokens(model, "two") == tokens(model)
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    assert "two (second 1.0)" in listing
    assert "option bits: 'auto' or 8 or 4 (default 'auto')" in listing
    assert "rejection (spec-plugins " in listing


@pytest.mark.parametrize(
    "source",
    [
        "import a_missing_module",
        "raise SystemExit(1)",
        PLUGIN.format(name="half") + "    raise RuntimeError('in the hook')",
        PLUGIN.format(name="half").replace("(register)", "(register, surprise)"),
        PLUGIN.format(name="with/slash"),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(install, model, source):
    install("broken", source)
    install("sound", PLUGIN.format(name="sound"))
    with pytest.warns(RuntimeWarning, match="'plugin' from broken 1.0 failed to load"):
        assert tokens(model, "sound") == tokens(model, "ngram") == tokens(model)
    with pytest.raises(ConfigError, match=r"Unknown drafter 'half'.*broken 1\.0 failed"):
        generate(model, "half")


def test_two_claims_to_one_name(install, model):
    install("rival", PLUGIN.format(name="ngram"))
    with pytest.raises(PluginError, match="'ngram' is claimed by") as error:
        generate(model, "ngram")
    assert "rival 1.0" in str(error.value)
    assert "spec-plugins" in str(error.value)
    assert tokens(model, "self") == tokens(model)


def test_a_plugin_registered_in_process_is_built_once_for_each_set_of_options(model):
    made = []

    def factory(token: int = 1):
        made.append(token)
        return Scripted(lambda request: [token])

    class Plugin:
        @hookimpl
        def register_drafters(self, register):
            register("local", factory)
            register("impostor", dict_factory)

    def dict_factory():
        return {}

    spec_plugins.register_plugin(plugin := Plugin())
    try:
        for token in (2, 3, 2):
            generate(model, {"drafter": "local", "token": token})
        with pytest.raises(PluginError, match=r"not a spec_plugins\.Drafter"):
            generate(model, "impostor")
    finally:
        spec_plugins.unregister_plugin(plugin)
    assert made == [2, 3]
    with pytest.raises(ConfigError, match="Unknown drafter 'local'"):
        generate(model, "local")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


def test_the_built_ins_are_ordinary_plugins():
    assert not [name for name in imports("spec_plugins") if name.startswith(("spec_drafters", "spec_verifiers"))]
    used = {name for folder in ("drafters", "verifiers") for name in imports(folder) if name.startswith("spec_plugins")}
    assert used <= {f"spec_plugins.{name}" for name in spec_plugins.__all__}
