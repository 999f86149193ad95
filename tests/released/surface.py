"""Describe the installed package's public surface as JSON values, and find what a later surface breaks."""

import argparse
import inspect
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib.metadata import distribution
from typing import Literal, get_args, get_origin
from unittest import mock

import torch
from helpers import Scripted, generate, tiny

import spec_plugins
from spec_plugins.cli import main
from spec_plugins.config import OWN_KEYS, AssistantConfig, Engine  # no public name gives the keys' defaults

HOOKS = ("register_drafters", "register_verifiers")
NEVER_BUILT = ("Block", "Call", "DraftRequest", "Feedback", "Position", "Scored")
# List the documented members of the objects whose classes have no public name.
DOCUMENTED = {
    "sampler": ("draw", "guess", "wants_more"),
    "runner": ("draw_on_device", "next_logits"),
    "fork": ("draw_on_device", "next_logits"),
    "tally": ("acceptance_rate", "accepted", "drafted"),
}
POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")


def describe():
    """Map each public thing's name to the facts about it that a program can rely on."""
    parts = (_exports(), _handed_objects(), _hooks(), _built_ins(), _assistant_keys(), _commands(_root_parser()))
    return {name: facts for part in parts for name, facts in part}


def _exports():
    for name in spec_plugins.__all__:
        value = getattr(spec_plugins, name)
        if inspect.isclass(value):
            yield name, _class(name, value)
            yield from _class_members(name, value)
        elif inspect.isfunction(value):
            yield name, {"kind": "function", "parameters": parameters_of(value)}
        else:
            yield name, {"kind": "object"}


def _class(name, cls):
    if issubclass(cls, Exception):
        bases = [base for base in cls.__mro__[1:] if _is_builtin(base) or base.__name__ in spec_plugins.__all__]
        return {"kind": "error", "bases": [base.__name__ for base in bases]}
    if name in NEVER_BUILT:
        return {"kind": "class"}
    abstract = sorted(getattr(cls, "__abstractmethods__", ()))
    return {"kind": "class", "abstract": abstract, "parameters": parameters_of(cls)}


def _is_builtin(cls):
    return cls.__module__ == "builtins"


def _class_members(name, cls):
    field_names = {field.name for field in fields(cls)} if is_dataclass(cls) else set()
    declared = {member for base in cls.__mro__ if not _is_builtin(base) for member in vars(base)}
    for member in _public(field_names | declared):
        value = getattr(cls, member, None)
        facts = _member(value)
        if member not in field_names and isinstance(value, bool | int | float | str):
            facts["default"] = repr(value)
        yield f"{name}.{member}", facts


def _public(names):
    return sorted(name for name in names if not name.startswith("_"))


def _member(value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        return {"kind": "method", "parameters": parameters_of(value)}
    return {"kind": "attribute"}


def parameters_of(function):
    return [_parameter(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]


def _parameter(parameter):
    default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
    return {"name": parameter.name, "kind": parameter.kind.name.lower(), **default}


class _Collector(spec_plugins.Drafter):
    """Keeps the objects that a drafter is handed."""

    def __init__(self):
        self.objects = {}

    def start(self, call):
        def propose(request):
            runner, fork = call.runner(call.target), call.fork(call.target)
            self.objects.update(Call=call, sampler=request.sampler, runner=runner, fork=fork)
            return [1]

        return Scripted(propose)


def _handed_objects():
    collector = _Collector()
    with torch.random.fork_rng(devices=[]):
        output = generate(spec_plugins.enable(tiny()), {"drafter": collector, "draft_tokens": 1}, max_new_tokens=4)
    objects = collector.objects | {"tally": output.speculation.by_position[0]}
    for name, members in (DOCUMENTED | {"Call": _public(dir(objects["Call"]))}).items():
        for member in members:
            if hasattr(objects[name], member):
                yield f"{name}.{member}", _member(getattr(objects[name], member))


def _hooks():
    """Register a plugin with every hook, and describe the `register` that each hook is called with."""
    heard = {}

    def listener(hook):
        return spec_plugins.hookimpl(lambda register: heard.update({hook: parameters_of(register)}))

    plugin = type("Listener", (), {hook: staticmethod(listener(hook)) for hook in HOOKS})()
    spec_plugins.register_plugin(plugin)
    spec_plugins.unregister_plugin(plugin)
    return [(f"hook {hook}", {"parameters": parameters}) for hook, parameters in heard.items()]


def _built_ins():
    plugins = [point.load() for point in distribution("spec-plugins").entry_points.select(group="spec_plugins")]
    for kind in ("drafter", "verifier"):
        factories = {}
        for plugin in plugins:
            if hook := getattr(plugin, f"register_{kind}s", None):
                hook(register=factories.__setitem__)
        for name, factory in factories.items():
            yield f"{kind} {name}", {"parameters": _options(factory)}


def _options(factory):
    """Describe options as keywords, since a dict gives them by name and in any order."""
    options = []
    for parameter in inspect.signature(factory).parameters.values():
        option = _parameter(parameter) | {"kind": "keyword_only"}
        if get_origin(parameter.annotation) is Literal:
            option["choices"] = list(get_args(parameter.annotation))
        options.append(option)
    return options


def _assistant_keys():
    defaults = AssistantConfig.parse({})
    for key in OWN_KEYS:
        facts = {"parameters": _options(Engine)} if key == "engine" else {"default": repr(getattr(defaults, key))}
        yield f"assistant {key}", facts


def _root_parser():
    """Catch the parser that `main` builds, as it begins to parse."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse,
        suppress(SystemExit),
    ):
        main([])
    return parse.call_args.args[0]


def _commands(parser, name="spec-plugins"):
    groups = [action for action in parser._actions if action.nargs == argparse.PARSER]
    arguments = [argument for action in parser._actions if action not in groups for argument in _arguments(action)]
    yield name, {"parameters": arguments}
    for group in groups:
        for command, subparser in group.choices.items():
            yield from _commands(subparser, f"{name} {command}")


def _arguments(action):
    """Describe each spelling of a flag as a keyword, and any other argument as a positional parameter."""
    facts = {"nargs": action.nargs, "repeats": isinstance(action, argparse._AppendAction)}
    if not action.required:
        facts["default"] = repr(action.default)
    if action.choices:
        facts["choices"] = list(action.choices)
    kind = "keyword_only" if action.option_strings else "positional_only"
    return [{"name": name, "kind": kind, **facts} for name in action.option_strings or [action.dest]]


def breaks(old, new):
    """List the differences that can break a program written against `old`. Additions are not among them."""
    return list(_entry_breaks(old, new, prefix=""))


def _entry_breaks(old, new, prefix):
    for name, facts in old.items():
        if name in new:
            yield from _fact_breaks(facts, new[name], prefix + name)
        else:
            yield f"{prefix}{name} is gone"


def _fact_breaks(old, new, name):
    if "choices" in new and "choices" not in old:
        yield f"{name} now takes only {new['choices']}"
    for fact, before in old.items():
        after = new.get(fact)
        if fact == "parameters":
            yield from _parameter_breaks(before, after or [], name)
        elif not _is_kept(fact, before, after):
            yield f"{name} changed its {fact} from {before} to {after}"


def _is_kept(fact, before, after):
    if (fact, before, after) == ("nargs", None, "?"):  # an argument has become optional
        return True
    if after is None:
        return before is None or fact == "choices"
    if fact in ("bases", "choices"):
        return set(before) <= set(after)
    if fact == "abstract":
        return set(after) <= set(before)
    return before == after


def _parameter_breaks(old, new, owner):
    before, after = ({each["name"]: each for each in parameters} for parameters in (old, new))
    yield from _entry_breaks(before, after, prefix=f"{owner}: ")
    old_order, new_order = ([each["name"] for each in side if each["kind"] in POSITIONAL] for side in (old, new))
    if set(old_order) <= set(new_order) and new_order[: len(old_order)] != old_order:
        yield f"{owner} changed its order from {old_order} to {new_order}"
    for name, parameter in after.items():
        if name not in before and "default" not in parameter and parameter["kind"] not in VARIADIC:
            yield f"{owner}: {name} is new and required"
