"""`spec-plugins serve`."""

import ipaddress
import math
import os
import signal
import socket
import time
import warnings
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spec_plugins.cli import settings
from spec_plugins.cli.arguments import API_KEY_VARIABLE, DEFAULT_MODEL
from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import Resources
from spec_plugins.engine.standalone import default_num_seqs, standalone_engine
from spec_plugins.errors import ConfigError, require
from spec_plugins.hf import loading
from spec_plugins.hf.gguf_names import is_gguf
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.runner.ranks import Ranks
from spec_plugins.stats import describe_paths
from spec_plugins.target.sharded import follow
from spec_plugins.utils.terminal import say
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import is_first_process, processes

if TYPE_CHECKING:  # these need the extra `serve`
    from spec_plugins.serve.access import Access
    from spec_plugins.serve.backend import Backend
    from spec_plugins.serve.connections import HttpServer

MAX_DEFAULT_LENGTH = 32768
_NUM_CACHED_REQUESTS = 2  # of the longest, so that an agent's history outlasts a request on the side
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(args: Namespace) -> None:
    require("serve", "fastapi", "uvicorn", "openai", "prometheus_client", "llguidance")
    args.model = _model_name(args)
    with ExitStack() as stack:
        # A wrong flag fails before the model loads, and so does a port or a folder that is taken.
        _assistant(args, saved=None)
        api_keys = _api_keys(args)
        disk = _disk_cache(args)
        if disk is not None:
            stack.enter_context(closing(disk))
        listener = stack.enter_context(_bound(args.host, args.port)) if is_first_process() else None

        model, tokenizer, processor = _load(args)
        traits = ModelTraits(model)
        length = _max_model_len(args, traits)
        slots = args.max_num_seqs or default_num_seqs(traits)
        open_engine = partial(
            standalone_engine,
            model,
            _assistant(args, saved=getattr(model.generation_config, "assistant", None)),
            max_num_seqs=slots,
            max_model_len=length,
            resources=Resources(disk=disk),
            prefill_chunk=args.prefill_chunk or (64 if traits.input_device.type == "cpu" else 2048),
            expected_rows=1,
            kv_cache_bytes=args.kv_cache_gb and math.ceil(args.kv_cache_gb * 2**30),
            num_cached_requests=_NUM_CACHED_REQUESTS,
        )
        if listener is not None:
            from spec_plugins.serve.server import Service

            service = Service(
                names=args.served_model_name or [args.model],
                tokenizer=tokenizer,
                processor=processor,
                open_engine=open_engine,
                max_num_seqs=slots,
                max_queue=args.max_queue,
                access=_access(args, listener, api_keys),
            )
            say("Starting the engine. A model's first start compiles its kernels and times them.")
            service.run(listener, partial(_announce, listener, length))
        elif ranks := Ranks.of(model):
            for number in _SIGNALS:  # rank 0 ends its requests first, and then dismisses this one
                signal.signal(number, signal.SIG_IGN)
            with open_engine() as (engine, _):
                follow(engine.target, ranks)


def _model_name(args: Namespace) -> str:
    has_flag = args.model is not DEFAULT_MODEL  # argparse leaves that very object where the flag is missing
    if args.target and has_flag and args.target != args.model:
        raise ConfigError("Name the model once: as MODEL, or with --model.")
    # A flag that takes several values would swallow a MODEL after it, which would then even be an API key.
    odd_origin = any("://" not in origin and origin not in ("*", "null") for origin in args.allow_origin[1:])
    may_hold_model = len(args.api_key) > 1 or len(args.allow_host) > 1 or odd_origin
    if may_hold_model and not (args.target or has_flag):
        raise ConfigError("Name the model first, before any flag that takes several values: serve MODEL --api-key KEY.")
    return args.target or args.model


def _access(args: Namespace, listener: socket.socket, api_keys: list[str]) -> "Access":
    from spec_plugins.serve.access import Access

    return Access(
        host=args.host,
        is_loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback,
        api_keys=api_keys,
        origins=[origin.lower().rstrip("/") for origin in args.allow_origin],
        hosts=args.allow_host,
        shares_cache=args.cache_scope == "key",
    )


def _announce(listener: socket.socket, wanted_length: int, server: "HttpServer", backend: "Backend") -> None:
    for number in _SIGNALS:
        signal.signal(number, server.handle_exit)
    if (max_length := backend.preparer.encoder.max_length) < wanted_length:
        say(f"No request gets over {max_length} tokens, all that the KV cache holds (--kv-cache-gb).")
    host, port = listener.getsockname()[:2]
    say(describe_paths(backend.worker.metrics.stats))
    say(f"Serving {backend.names[0]} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")


def _load(args: Namespace) -> tuple[Any, Any, Any]:
    """Return the model, its tokenizer, and its processor if it takes images."""
    start = time.monotonic()
    if is_first_process():
        say(f"Loading {args.model}.")
    processor = None
    try:
        processor = None if is_gguf(args.model) else loading.load_image_processor(args.model)
    except ConfigError as error:
        warnings.warn(f"The server takes no images. {error}", stacklevel=1)
    model, tokenizer = Workload(args.model, settings.placement(args), False, {}).load(with_vision=processor is not None)
    if processor is not None:
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if is_first_process():
        say(f"Loaded {model.get_memory_footprint() / 2**30:.1f} GiB of weights in {time.monotonic() - start:.1f} s.")
    return model, tokenizer, processor


def _max_model_len(args: Namespace, traits: ModelTraits) -> int:
    if traits.is_encoder_decoder:
        raise ConfigError(f"serve takes a decoder alone, and {args.model} has an encoder.")
    length = args.max_model_len or min(traits.first_boundary, MAX_DEFAULT_LENGTH)
    if length > traits.context_length:
        raise ConfigError(
            f"--max-model-len is {length}, and the context of {args.model} holds {traits.context_length}."
        )
    return length


def _disk_cache(args: Namespace) -> DiskCache | None:
    if args.prefix_cache_dir is None:
        return None
    if processes() > 1:
        raise ConfigError("--prefix-cache-dir does not serve a sharded target.")
    return DiskCache(Path(args.prefix_cache_dir), round(args.prefix_cache_dir_gb * 2**30))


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
