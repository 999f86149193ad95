"""The checks that come before a request reaches the engine."""

import asyncio
import os

import psutil
import pytest

from spec_plugins import cli
from spec_plugins.serve import schema_trial
from spec_plugins.serve.access import Access
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.grammar import Schemas
from spec_plugins.serve.schema_trial import SchemaTrials

LOCAL = Access("127.0.0.1", is_loopback=True)
PUBLIC = Access("0.0.0.0", is_loopback=False)
SLOW = {"type": "object", "patternProperties": {f"^p{index}_[a-z]+$": {"type": "integer"} for index in range(1000)}}


def is_let_in(access, **headers):
    try:
        access.check_browser(headers)
    except ApiError as error:
        assert error.status == 403
        return False
    return True


def test_a_name_that_a_stranger_could_point_here_is_refused():
    for host in ("localhost:8000", "LOCALHOST.", "127.0.0.1", "[::1]:80", "a.localhost", "host.docker.internal:1"):
        assert is_let_in(LOCAL, host=host) and is_let_in(PUBLIC, host=host)
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", "notlocalhost.com", "[::1"):
        assert not is_let_in(LOCAL, host=host) and not is_let_in(PUBLIC, host=host)
    for host in ("llm:8000", "llm.default.svc.cluster.local"):
        assert is_let_in(PUBLIC, host=host) and not is_let_in(LOCAL, host=host)
    assert is_let_in(Access("127.0.0.1", True, hosts=["Other.example"]), host="other.example:443")
    assert is_let_in(Access("127.0.0.1", True, api_keys=["key"]), host="other.example")


def test_a_page_needs_its_origin_allowed():
    allowing = Access("127.0.0.1", True, ["key"], origins=["http://localhost:3000"])
    for origin in ("http://other.example", "null", "http://localhost:3001", ""):
        assert not is_let_in(LOCAL, origin=origin) and not is_let_in(allowing, origin=origin)
    assert is_let_in(allowing, origin="http://localhost:3000")


def test_a_key_comes_as_a_bearer_token_or_as_anthropics_header():
    access = Access("", True, ["one", "two"])
    assert [access.key_of({"authorization": f"Bearer {key}"}) for key in ("one", "two")] == ["one", "two"]
    assert access.key_of({"authorization": "Bearer other", "x-api-key": "two"}) == "two"
    for headers in ({}, {"authorization": "Bearer on"}, {"authorization": "Basic one"}, {"x-api-key": ""}):
        with pytest.raises(ApiError, match="API key"):
            access.key_of(headers)


def chain(link):
    kinds = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(20_000)}
    return {"$defs": kinds | {"d20000": {"type": "integer"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [chain(lambda inner: {"type": "array", "items": inner}), chain(lambda inner: {"anyOf": [inner, {}]}), SLOW],
    ids=["deep arrays", "deep unions", "slow"],
)
def test_a_schema_that_would_crash_or_stall_the_server_is_refused(schema, monkeypatch):
    monkeypatch.setattr(schema_trial, "CPU_SECONDS", (0.1, 0.3))
    with pytest.raises(ApiError, match="nested too deeply, or takes over"):
        asyncio.run(SchemaTrials().check(Schemas("tools", {"type": "integer"}, schema), None))


def test_an_ordinary_schema_passes_a_slow_one_whose_process_ends_with_its_request(monkeypatch):
    monkeypatch.setattr(schema_trial, "CPU_SECONDS", (0.2, 600))

    def compilers(seconds):
        children = (each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid())
        return [child for child in children if (child.info["cmdline"] or [])[-1:] == [seconds]]  # a zombie has none

    async def main():
        trials = SchemaTrials()
        slow = asyncio.create_task(trials.check(Schemas("tools", SLOW, None), None))
        while not (running := compilers("600")):
            assert not slow.done()
            await asyncio.sleep(0.02)
        await trials.check(Schemas("tools", {"type": "object"}, None), None)
        assert running[0].is_running()
        slow.cancel()
        await asyncio.wait([slow])
        assert not running[0].is_running()

    asyncio.run(main())


@pytest.mark.parametrize("flag", ["--api-key", "--allow-host", "--allow-origin"])
def test_a_model_after_a_flag_with_several_values_is_not_taken_for_one_of_them(flag, capsys):
    assert cli.main(["serve", flag, "value", "gpt2"]) == 2
    assert "Name the model first" in capsys.readouterr().err
