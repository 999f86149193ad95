"""Keep timings on disk, one file for each machine and shape of model.

Every later call and process reads the same numbers, so they plan alike. Where they cannot be kept, none are taken.
Those of a busy machine would mislead every later call, so they are not kept.
"""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from spec_plugins.utils import files

Measure = Callable[[], list[float] | None]  # None if the machine was too busy

_BUSY = "the machine was too busy to time the model"


class Untimed(Exception):
    """Why a `Measure` has no result, other than a busy machine."""


@dataclass(frozen=True)
class Measurement:
    """What `afresh` did for one model."""

    model: Any
    rows: Sequence[int]  # the tokens of the pass that each of the seconds is for
    path: Path | None  # None for a model that is not timed
    failure: str | None  # why nothing new was stored

    @property
    def stored(self) -> list[float] | None:
        return None if self.path is None else _read(self.path, len(self.rows))


_afresh: ContextVar[list[Measurement] | None] = ContextVar("spec_plugins.calibration", default=None)
_given_up: set[Path] = set()  # this process plans from estimates for these, so that its calls plan alike


@contextmanager
def afresh() -> Iterator[list[Measurement]]:
    """Measure each model that a call inside plans for, whatever is stored."""
    measurements: list[Measurement] = []
    token = _afresh.set(measurements)
    try:
        yield measurements
    finally:
        _afresh.reset(token)


def untimed(model: Any, reason: str) -> list[float] | None:
    """Note for `afresh` why `model` is not timed. There are no seconds to return."""
    if (measurements := _afresh.get()) is not None:
        measurements.append(Measurement(model, (), None, reason))
    return None


def stored_seconds(
    model: Any,
    subject: dict[str, Any],
    rows: Sequence[int],
    measure: Measure,
    is_stale: Callable[[list[float]], bool] = lambda stored: False,
) -> list[float] | None:
    """Return the seconds for each of `rows` in the file that `subject` names, which `measure` fills if need be."""
    subject = {"code": files.source_digest("kernels", "runner"), **subject}  # costs go with the code that was timed
    measurements = _afresh.get()
    path = files.cache_folder() / f"costs-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]}.json"
    stored = _read(path, len(rows))
    is_missing = stored is None or is_stale(stored)
    if measurements is not None and any(measurement.model is model for measurement in measurements):
        measurements = None  # it has just been measured
    if measurements is not None or (is_missing and path not in _given_up):
        failure = _store(path, subject | {"rows": rows}, measure, outdated=stored)
        _given_up.update([path] if failure and is_missing else [])
        if measurements is not None:
            measurements.append(Measurement(model, rows, path, failure))
        elif failure == _BUSY:
            advice = "Run `spec-plugins calibrate` when it is idle."
            warnings.warn(f"Planning from estimates: {_BUSY}. {advice}", stacklevel=1)
    return None if path in _given_up else _read(path, len(rows))


def _store(path: Path, header: dict[str, Any], measure: Measure, outdated: Any) -> str | None:
    """Replace the `outdated` costs, unless another process just has. Returns why that failed, if it did."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if _read(path, len(header["rows"])) == outdated:
                if (seconds := _outside_function_modes(measure)) is None:
                    return _BUSY
                text = json.dumps(header | {"seconds": seconds})
                files.replace(path, lambda scratch: scratch.write_text(text))  # other processes read with no lock
    except Untimed as error:
        return str(error)
    except OSError as error:
        return f"{path.parent} cannot be written ({error.strerror})"
    _given_up.discard(path)
    return None


def _outside_function_modes(measure: Measure) -> list[float] | None:
    """A mode that the caller is in, such as `OwnGenerators`, would add its time to every operator."""
    with ExitStack() as stack:
        while torch.overrides._get_current_function_mode() is not None:
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        return measure()


def _read(path: Path, count: int) -> list[float] | None:
    try:
        seconds = list(map(float, json.loads(path.read_bytes())["seconds"]))
    except (KeyError, OSError, RecursionError, TypeError, ValueError):
        return None
    return seconds if len(seconds) == count and all(duration > 0 for duration in seconds) else None
