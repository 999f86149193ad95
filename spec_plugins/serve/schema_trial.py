"""Compile a client's schema in a process of its own first, where it can neither crash the server nor outlast a limit.

llguidance recurses through a schema's references, and some keywords take it minutes. A thread could not be stopped.
"""

import asyncio
import hashlib
import json
import sys
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.grammar import Schemas

# Limits on CPU time. Each has its own queue, so the few schemas that need the longer limit do not hold up the rest.
CPU_SECONDS = (0.2, 3.0)

_WALL_SECONDS = 30.0  # for a system that has no CPU timer
_COMPILER = str(Path(__file__).with_name("schema_compiler.py"))
_MAX_VERDICTS = 1024


class SchemaTrials:
    """For the HTTP thread. A trial that is cancelled kills its process."""

    def __init__(self) -> None:
        self._queues = {seconds: asyncio.Lock() for seconds in CPU_SECONDS}
        self._verdicts: OrderedDict[Hashable, bool] = OrderedDict()

    async def check(self, schemas: Schemas, scope: Hashable) -> bool:
        """Return whether a schema is slow. Timing reveals a cached verdict, so each scope has its own verdicts."""
        is_slow = False
        for grammar in schemas.grammars():
            text = json.dumps({"grammars": [grammar]}).encode()
            for seconds in CPU_SECONDS:
                if await self._compiles(text, seconds, scope):
                    break
                is_slow = True
            else:
                cause = f"it is nested too deeply, or takes over {CPU_SECONDS[-1]:g} s or 1 GiB to compile"
                raise ApiError(f"The JSON schema cannot be enforced: {cause}.", schemas.param)
        return is_slow

    async def _compiles(self, grammar: bytes, seconds: float, scope: Hashable) -> bool:
        key = scope, seconds, hashlib.sha256(grammar).digest()
        if key not in self._verdicts:
            async with self._queues[seconds]:
                if key not in self._verdicts:
                    self._verdicts[key] = await _run_compiler(grammar, seconds)
                if len(self._verdicts) > _MAX_VERDICTS:
                    self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        return self._verdicts[key]


async def _run_compiler(grammar: bytes, seconds: float) -> bool:
    """Return whether the compiler finished. An invalid schema gets its error message from the server's own run."""
    command = sys.executable, _COMPILER, str(seconds)
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stderr=DEVNULL, start_new_session=True)
    try:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(process.communicate(grammar), _WALL_SECONDS)
        return process.returncode == 0
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
