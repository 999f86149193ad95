"""A line on standard error for each request. It holds counts and rates, and never a client's text."""

import time
from dataclasses import dataclass, field

from spec_plugins.serve.usage import Usage
from spec_plugins.utils.terminal import say


@dataclass
class Progress:
    """How far a request has come."""

    route: str
    outcome: str = "client left"
    usage: Usage = field(default_factory=Usage)  # of its choices that have ended
    started_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None

    def describe(self) -> str:
        now = time.monotonic()
        usage = self.usage
        line = f"{self.route} {self.outcome} in {now - self.started_at:.2f} s"
        if not (usage.prompt and self.first_token_at):
            return line
        prefill_rate = (usage.prompt - usage.cached) / max(1e-6, self.first_token_at - self.started_at)
        decode_rate = max(0, usage.output - 1) / max(1e-6, now - self.first_token_at)
        return (
            f"{line} | prompt: {usage.prompt} tokens, {usage.cached} cached, {prefill_rate:.1f}/s"
            f" | output: {usage.output} tokens, {decode_rate:.1f}/s, {usage.tokens_per_pass:.2f} per target pass"
        )


class RequestLog:
    def __init__(self) -> None:
        self._warned: set[str] = set()

    def note(self, progress: Progress) -> None:
        say(f"{time.strftime('%H:%M:%S')} {progress.describe()}")

    def warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            say(f"warning: {warning}")
