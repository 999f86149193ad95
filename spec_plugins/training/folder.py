"""A run's folder: whose it is, how far the run has come, and where its files go.

The drafter's files lie at the top, where loaders look. Everything else is under `distill/`. People publish the folder,
so a finished one holds no prompt, and no file that someone else put there is ever replaced or removed.
"""

import hashlib
import json
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from spec_plugins.errors import ConfigError
from spec_plugins.prompts import Prompt
from spec_plugins.utils import files
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import is_first_process

VERSION = 1  # of run.json, the examples and the checkpoint
MAX_HELD_OUT = 64


@dataclass(frozen=True)
class Job:
    """The settings of a run, all of which must be the same when it resumes."""

    workload: Workload
    draft: str | None  # the model that gets an adapter
    head: str | None  # or the kind of head
    prompts: Sequence[Prompt]  # distinct ones
    draft_tokens: int
    seed: int

    def split(self) -> tuple[list[Prompt], list[Prompt]]:
        """Return the prompts to train on, and the tenth that is held out, both shuffled."""
        shuffled = random.Random(self.seed).sample(self.prompts, len(self.prompts))
        count = max(1, min(MAX_HELD_OUT, len(shuffled) // 10))
        return shuffled[count:], shuffled[:count]

    def flags(self) -> dict[str, Any]:
        workload = self.workload
        text = json.dumps([prompt.content for prompt in self.prompts])
        return {
            "model": absolute(workload.model),
            "draft": self.draft and absolute(self.draft),
            "head": self.head,
            "prompts": f"{len(self.prompts)} with the digest {hashlib.sha256(text.encode()).hexdigest()[:12]}",
            "dtype": workload.placement.dtype,
            "quantize": workload.placement.quantize,
            "raw": workload.raw,
            "draft_tokens": self.draft_tokens,
            "seed": self.seed,
            **workload.settings,
        }


@dataclass(frozen=True)
class Score:
    prompts: int  # how many of the held-out prompts were measured, from the first on
    new_tokens: int
    target_passes: int
    seconds: float

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / self.target_passes


@dataclass
class RunState:
    stage: Literal["answering", "training", "trained"] = "answering"
    seconds: float = 0.0  # of the budget, for work that is saved
    answers: int = 0
    steps: int = 0
    before: Score | None = None
    after: Score | None = None


class RunFolder:
    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self.state = RunState()
        self.checkpoints: dict[str, str | None] = {}  # the digests of the models' files that the run began with
        self._flags = job.flags()
        work = path / "distill"
        self.examples = work / "examples"
        self.checkpoint = work / "checkpoint.pt"
        self.staged = work / "drafter"  # where the drafter is saved, before its files move to the top
        self._run = work / "run.json"
        self._lock = work / "lock"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this run, and read its state. Raises if it holds another run, or foreign files."""
        try:
            with ExitStack() as stack:
                if is_first_process():
                    self._check_is_free()
                    self._lock.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self._lock, blocking=False))
                self._load()
                yield
        except Timeout as error:
            raise ConfigError(f"Another distill is running in {self.path}.") from error
        except OSError as error:
            raise ConfigError(f"Cannot use {error.filename or self.path}: {error.strerror or error}.") from error

    def _load(self) -> None:
        if not self._run.exists():
            return
        text = files.read_text(self._run)
        try:
            saved = json.loads(text)
            if saved["version"] > VERSION:
                raise ValueError("a later release wrote it")
            flags = dict(saved["flags"])
            state = saved["state"]
            scores = {key: state[key] and Score(**state[key]) for key in ("before", "after")}
            self.state = RunState(**state | scores)
            self.checkpoints = dict(saved.get("checkpoints", {}))
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"Cannot read {self._run}: {error}. Give a new --out.") from error
        for key in self._flags | flags:
            saved_value = flags.get(key)
            value = self._flags.get(key)
            if saved_value != value:
                difference = f"--{key.replace('_', '-')} is {saved_value!r} there, and {value!r} here"
                raise ConfigError(f"{self.path} holds another run: {difference}. Give a new --out.")

    def save(self) -> None:
        if is_first_process():
            fields = {"flags": self._flags, "checkpoints": self.checkpoints, "state": asdict(self.state)}
            text = json.dumps({"version": VERSION, **fields}, indent=2)
            files.replace(self._run, lambda path: path.write_text(text))

    def publish_drafter(self) -> None:
        """Move the staged files to the top."""
        staged = sorted(self.staged.glob("*"))
        if taken := [path.name for path in staged if (self.path / path.name).exists()]:
            advice = "Move it away, and the same command finishes the run"
            raise ConfigError(f"The drafter is trained, and {self.path} has a {taken[0]} already. {advice}.")
        for path in staged:
            path.rename(self.path / path.name)

    def remove_working_files(self) -> None:
        """Remove the checkpoint and the examples, which hold the prompts' tokens and must not be published."""
        leftovers = [
            *files.leftovers(self.examples, "[0-9]*.safetensors"),
            *files.leftovers(self.checkpoint.parent, self.checkpoint.name),
        ]
        for path in [*self.examples.glob("[0-9]*.safetensors"), self.checkpoint, *leftovers]:
            path.unlink(missing_ok=True)
        self._run.with_name("held_out.jsonl").unlink(missing_ok=True)  # an earlier release's; see `save_held_out`
        for folder in (self.examples, self.staged):
            with suppress(OSError):  # it is gone, or holds someone's own file
                folder.rmdir()

    def _check_is_free(self) -> None:
        if self._run.exists() or not self.path.exists():
            return
        work = self._lock.parent
        paths = set(self.path.iterdir())
        if work.is_dir():
            paths.update(work.iterdir())
        if names := sorted(path.name for path in paths - {work, self._lock, *files.leftovers(work, self._run.name)}):
            raise ConfigError(f"{self.path} holds {names[0]}, and no run of distill. Give a new or empty --out.")


def save_held_out(prompts: Sequence[Prompt]) -> Path:
    """Write the held-out prompts for `bench`. They go to the cache folder, where only their owner can read them."""

    def row(prompt: Prompt) -> dict[str, Any]:
        content = prompt.content
        return {"prompt": content} if isinstance(content, str) else {"messages": [turn._asdict() for turn in content]}

    text = "".join(json.dumps(row(prompt)) + "\n" for prompt in prompts)
    path = files.cache_folder() / f"held-out-{hashlib.sha256(text.encode()).hexdigest()[:12]}.jsonl"
    with suppress(OSError):  # `files.write` then reports the cause
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
    files.write(path, text)
    return path


def absolute(name: str) -> str:
    """Return a folder's whole path, or a hub id as it is."""
    folder = os.path.expanduser(name)
    return os.path.realpath(folder) if os.path.isdir(folder) else name
