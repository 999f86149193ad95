"""The `spec-plugins` command. A subcommand's module, and torch with it, is imported only when it runs."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from spec_plugins.cli.arguments import parser
from spec_plugins.errors import SpecPluginsError
from spec_plugins.utils.terminal import printable

_MODULES = {"generate": "generate", "bench": "bench", "list": "listing", "check": "check", "calibrate": "calibrate"}


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the terminal's encoding cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return import_module(f"{__name__}.{_MODULES[args.command]}").run(args) or 0
    except SpecPluginsError as error:
        print(printable(f"spec-plugins: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)
