"""`spec-plugins check`."""

from argparse import Namespace
from typing import Any

from spec_plugins import conformance
from spec_plugins.config import load_config
from spec_plugins.errors import ConfigError
from spec_plugins.utils.terminal import printable


def run(args: Namespace) -> int:
    if bool(args.name) == bool(args.config):
        raise ConfigError("Give either a name or --config.")
    plugin: Any = args.name or load_config(args.config)
    failed = False
    for name, verdict, detail in conformance.run(plugin):
        print(printable(f"{name:14}{verdict}{': ' if detail else ''}{detail}"), flush=True)
        failed |= verdict == "FAILED"
    return int(failed)
