"""`spec-plugins serve`."""

import ipaddress
import math
import os
import signal
import socket
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from spec_plugins.cli import settings
from spec_plugins.cli.arguments import API_KEY_VARIABLE
from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import Resources
from spec_plugins.engine.standalone import RequestFactory, default_num_seqs, standalone_engine
from spec_plugins.errors import ConfigError, require
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.runner.ranks import Ranks
from spec_plugins.stats import describe_paths
from spec_plugins.target.sharded import follow
from spec_plugins.utils.terminal import say
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import is_first_process

MAX_DEFAULT_LENGTH = 32768
GRACE_SECONDS = 600  # that running requests get after SIGTERM


def run(args: Namespace) -> None:
    require("serve", "fastapi", "uvicorn", "openai", "prometheus_client", "llguidance")
    _assistant(args, saved=None)  # a wrong flag fails before the model loads, and so does a port that is taken
    api_keys = _api_keys(args)
    listener = _bound(args.host, args.port) if is_first_process() else None
    model, tokenizer = Workload(args.model, settings.placement(args), False, {}).load()
    traits = ModelTraits(model)
    if traits.is_encoder_decoder:
        raise ConfigError(f"serve takes a decoder alone, and {args.model} has an encoder.")
    length = args.max_model_len or min(traits.first_boundary, MAX_DEFAULT_LENGTH)
    if length > traits.context_length:
        raise ConfigError(
            f"--max-model-len is {length}, and the context of {args.model} holds {traits.context_length}."
        )
    slots = args.max_num_seqs or default_num_seqs(traits)
    open_engine = partial(
        standalone_engine,
        model,
        _assistant(args, saved=getattr(model.generation_config, "assistant", None)),
        max_num_seqs=slots,
        max_model_len=length,
        resources=Resources(),
        prefill_chunk=args.prefill_chunk or (64 if traits.input_device.type == "cpu" else 2048),
        expected_rows=1,
        kv_cache_bytes=args.kv_cache_gb and math.ceil(args.kv_cache_gb * 2**30),
    )
    if listener is not None:
        with listener:
            _serve(args, model, tokenizer, open_engine, slots + args.max_queue, length, listener, api_keys)
    elif ranks := Ranks.of(model):
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 ends its requests first, and then dismisses this one
            signal.signal(number, signal.SIG_IGN)
        with open_engine() as (engine, _):
            follow(engine.target, ranks)


def _serve(
    args: Namespace,
    model: Any,
    tokenizer: Any,
    open_engine: Any,
    max_choices: int,
    length: int,
    listener: socket.socket,
    api_keys: list[str],
) -> None:
    from spec_plugins.serve.access import Access
    from spec_plugins.serve.app import build_app
    from spec_plugins.serve.connections import HttpServer
    from spec_plugins.serve.exchange import Backend, Quota
    from spec_plugins.serve.preparation import Preparer
    from spec_plugins.serve.worker import EngineWorker

    def start(make_request: RequestFactory) -> None:
        host, port = listener.getsockname()[:2]
        origins = [origin.lower().rstrip("/") for origin in args.allow_origin]
        access = Access(args.host, ipaddress.ip_address(host).is_loopback, api_keys, origins, args.allow_host)
        if make_request.max_length < length:
            say(f"No request gets over {make_request.max_length} tokens, all that the KV cache holds (--kv-cache-gb).")
        preparer = Preparer(model, tokenizer, make_request)
        backend = Backend(args.model, tokenizer, preparer, worker, Quota(max_choices, "choices"))
        server = HttpServer(build_app(backend, access), GRACE_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen()
        http = stack.enter_context(ThreadPoolExecutor(1, "http")).submit(server.run, [listener])
        http.add_done_callback(lambda _: worker.stop())
        stack.callback(http.result)
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        say(describe_paths(worker.metrics.stats))
        say(f"Serving {args.model} at {url}")

    worker = EngineWorker(open_engine)
    with ExitStack() as stack:
        worker.run(start)


def _api_keys(args: Namespace) -> list[str]:
    from_variable = [os.environ[API_KEY_VARIABLE]] if API_KEY_VARIABLE in os.environ else []
    keys = args.api_key or from_variable
    if not all(key.strip() for key in keys):
        raise ConfigError(f"The API key is empty. Give one, or neither --api-key nor {API_KEY_VARIABLE}.")
    return keys


def _bound(host: str, port: int) -> socket.socket:
    """Return a socket that refuses connections until it listens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}.") from error
    return listener


def _assistant(args: Namespace, saved: Any) -> AssistantConfig:
    """Add a drafter for the requests' predictions. Only `coupled` makes a seed's sample independent of the load."""
    config = settings.lasting_assistant(args, saved)
    if config.verifier not in (None, "coupled"):
        raise ConfigError(f"serve verifies with 'coupled', and the setting names the verifier {config.verifier!r}.")
    drafters = ["prediction", {"drafter": config.drafter, **config.drafter_options}]
    return replace(config, drafter="cascade", drafter_options={"drafters": drafters}, verifier="coupled")
