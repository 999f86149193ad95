"""The `spec-plugins` command. A subcommand's module, and torch with it, is imported only when it runs."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from spec_plugins.cli.arguments import parser
from spec_plugins.errors import SpecPluginsError
from spec_plugins.utils.terminal import printable

_MODULES = {"list": "listing"}  # every other subcommand's module has the subcommand's name


def main(argv: Sequence[str] | None = None, load: Callable[[str], ModuleType] = import_module) -> int:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the terminal's encoding cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return load(f"{__name__}.{_MODULES.get(args.command, args.command)}").run(args) or 0
    except SpecPluginsError as error:
        print(printable(f"spec-plugins: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has closed the pipe, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def run_process() -> NoReturn:
    """Run the command as a process of its own. A rank of a sharded model exits without shutting Python down.

    Gloo's threads outlive `destroy_process_group`, and abort a process in which they free a tensor during that
    shutdown (pytorch 190489).
    """
    status = main(load=_import_for_good)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _import_for_good(name: str) -> ModuleType:
    """torch and transformers make a million objects that stay, and each full collection would go through them all."""
    gc.disable()
    module = import_module(name)
    gc.freeze()
    gc.enable()
    return module


def _show_warning(message: Warning | str, *details: object, **keywords: object) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)
