"""`spec-plugins bench`."""

import re
import warnings
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from spec_plugins.bench import report
from spec_plugins.bench.results import Results
from spec_plugins.bench.runs import Bench
from spec_plugins.cli import planning
from spec_plugins.errors import ConfigError, require
from spec_plugins.utils.files import write
from spec_plugins.utils.terminal import printable, say
from spec_plugins.workload.placement import is_first_process

_PAGE_HEAD_BYTES = 4096  # how much of an HTML file is searched for a report's title


def run(args: Namespace) -> None:
    if args.saved:
        _report_on(Path(args.saved).expanduser(), args)
        return
    plan = planning.plan(args)
    path = Path(args.json or f"bench-{plan.digest}.json").expanduser()
    if not is_first_process():
        Bench(plan, plan.blank(), path).run()
        return
    _refuse_input_as_output(args, path)
    page = _page_path(args, _writable(path))
    results = plan.blank() if args.restart else plan.start(path)
    if results.finished:
        _show(results, page)
        say(f"Nothing was measured: {path} holds this whole run. Pass --restart to measure again.")
        return
    if results.begun:
        say(f"Going on with the unfinished run in {path}.")
    try:
        Bench(plan, results, path).run()
    except KeyboardInterrupt:  # still report on the prompts that were finished
        if results.begun:
            say(f"Saved to {path}. The same command{' without --restart' * args.restart} goes on from here.")
            _show(results, page)
        raise
    say(f"Saved to {path}.")
    _show(results, page)


def _report_on(path: Path, args: Namespace) -> None:
    results = Results.load(path)
    if not results.begun:
        raise ConfigError(f"{path} holds no runs.")
    _show(results, _page_path(args, path))


def _page_path(args: Namespace, saved: Path) -> Path | None:
    """Where the HTML report goes. If it cannot be written and --html did not ask for it, warn and return None."""
    page = Path(args.html).expanduser() if args.html else saved.with_suffix(".html")
    if page.resolve() == saved.resolve():
        raise ConfigError(f"The results and the report cannot both go to {page}.")
    _refuse_input_as_output(args, page)
    try:
        require("The HTML report", "matplotlib", "jinja2")
        if not args.html and _holds_other_text(page):
            raise ConfigError(f"{page} is no report of spec-plugins, so it stays as it is.")
        return _writable(page)
    except ConfigError as error:
        if args.html:
            raise
        later = f"spec-plugins bench --from {saved} --html FILE"
        warnings.warn(f"{str(error).rstrip('.')}. `{later}` can write the report later.", stacklevel=1)
        return None


def _refuse_input_as_output(args: Namespace, output: Path) -> None:
    for name in filter(None, (args.prompts, args.config, *(args.paper or ()))):
        with suppress(OSError):
            if output.samefile(Path(name).expanduser()):
                raise ConfigError(f"{output} is an input of this command, and would be written over.")


def _holds_other_text(page: Path) -> bool:
    with suppress(OSError), page.open("rb") as file:
        start = file.read(_PAGE_HEAD_BYTES)
        return bool(start) and not re.search(rb"<title>[^<]*spec-plugins", start)
    return False


def _writable(path: Path) -> Path:
    """Return `path` if it can be written, so that a bad path fails before the first prompt is timed."""
    try:
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    return path


def _show(results: Results, path: Path | None) -> None:
    if path:  # first, since standard output may be a pipe that has closed
        from spec_plugins.bench import page

        write(path, page.render(results))
        say(f"The report is in {path}.")
    print(printable(report.render(results)), flush=True)
