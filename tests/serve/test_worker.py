"""The engine's worker, which a tiny model cannot be made to fail through HTTP."""

from functools import partial

from helpers import Scripted, fixed, tiny, tokenizer

from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.serve.choice import Choice
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.parsing.dialect import Dialect
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.usage import Usage
from spec_plugins.serve.worker import EngineWorker
from spec_plugins.utils.detokenizer import Detokenizer


def test_after_a_round_has_failed_a_new_engine_takes_the_waiting_requests():
    drafter = Scripted(lambda request: 1 / 0 if request.tokens[0] == 13 else [])
    worker, ends, requests = EngineWorker(partial(standalone_engine, tiny(), fixed(drafter), 1)), [], []

    def send(item):
        if isinstance(item, ApiError | Usage):
            ends.append(item)
        if len(ends) == 2:
            worker.stop()

    def submit(make_request):
        requests.extend(make_request([first], max_new_tokens=5) for first in (13, 14))
        choices = [Choice(0, request, OutputParser(Dialect()), Detokenizer(tokenizer())) for request in requests]
        for choice in choices:
            choice.send = send
        worker.submit(choices)

    worker.run(submit)
    failed, finished = ends
    assert (failed.status, finished.output) == (500, 5) and "ZeroDivisionError" in str(failed)
    assert [request.finish_reason for request in requests] == ["error", "length"]
