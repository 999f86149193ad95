"""`spec-plugins list`."""

import inspect
from argparse import Namespace
from typing import get_args

from spec_plugins.plugins.registry import Kind, registry
from spec_plugins.utils.options import describe_options
from spec_plugins.utils.terminal import printable


def run(args: Namespace) -> None:
    for kind in get_args(Kind):
        print(f"{kind.title()}s")
        entries = registry().entries(kind)
        for entry in entries:
            clash = sum(rival.name == entry.name for rival in entries) > 1
            lines = [f"  {entry.name} ({entry.package})" + ("  UNUSABLE: the name is claimed twice" if clash else "")]
            lines += inspect.cleandoc(entry.factory.__doc__ or "").splitlines()[:1]
            lines += [f"option {option}" for option in describe_options(entry.factory)]
            print(printable("\n      ".join(lines)))
