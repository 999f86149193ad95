"""A run's clock, which goes on from where an interrupted run was saved, and its progress bar."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from spec_plugins.training.folder import RunFolder
from spec_plugins.workload.placement import is_first_process


class Budget:
    def __init__(self, seconds: float, folder: RunFolder) -> None:
        self.total = seconds
        self._folder = folder
        self._start = time.monotonic() - folder.state.seconds
        self._bar = tqdm(disable=True)

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """The seconds until the last measurement must begin. It takes about as long as the first."""
        before = self._folder.state.before
        return self.total - self.spent - (before.seconds if before else 0.0)

    def save(self) -> None:
        """Save the run's state, and charge it the time so far."""
        self._folder.state.seconds = self.spent
        self._folder.save()

    @contextmanager
    def shown(self) -> Iterator[None]:
        with tqdm(
            total=self.total / 60,
            initial=min(self.spent, self.total) / 60,
            desc="Loading",
            bar_format="{percentage:3.0f}%|{bar:20}| {n:.1f} of {total:g} minutes: {desc}",
            disable=not is_first_process(),
        ) as self._bar:
            yield

    def show(self, activity: str) -> None:
        self._bar.set_description_str(activity, refresh=False)
        self._bar.n = min(self.spent, self.total) / 60
        self._bar.update(0)
