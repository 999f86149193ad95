"""A tiny chat model, and the server: as a process of its own, or in this one on a model that follows a script."""

import json
import queue
import re
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import NamedTuple

import anthropic
import openai
from helpers import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.serve.access import Access
from spec_plugins.serve.server import Service

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} <tool_call>{% endif %}"
    "{% for each in messages %}{{ raise_exception('no shouting') if each.content == 'A' }}"
    "{{ each.role[0] }}:{{ each.content }}"
    "{% for call in each.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def byte_tokenizer():
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def save_chat_model(folder, seed=0):
    tiny(seed, vocab_size=257, initializer_range=0.15, eos_token_id=0, max_position_embeddings=4096).save_pretrained(
        folder
    )
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def metric(address, name):
    """Return one figure of /metrics, from a server at host:port."""
    with closing(HTTPConnection(address, timeout=600)) as connection:
        connection.request("GET", "/metrics")
        return float(
            re.search(rf"^spec_plugins_{re.escape(name)} (\S+)$", connection.getresponse().read().decode(), re.M)[1]
        )


@dataclass
class Puppet:
    """Stands in for the server's `RequestFactory`. The model prefers `reply`: a text, or a function of the prompt."""

    tokenizer: object
    reply: object = None
    prompts: list = field(default_factory=list)  # as text
    factory: object = None

    def __getattr__(self, name):
        return getattr(self.factory, name)

    def __call__(self, ids, seed, logits_processor, **settings):
        self.prompts.append(self.tokenizer.decode(ids))
        text = self.reply(self.prompts[-1]) if callable(self.reply) else self.reply
        script = [*self.tokenizer.encode(text or "", add_special_tokens=False), self.tokenizer.eos_token_id]

        def prefer(so_far, scores):
            scores = scores.clone()
            scores[0, script[min(so_far.shape[1] - len(ids), len(script) - 1)]] += 1000
            return scores

        return self.factory(ids, seed, logits_processor=[prefer] * (text is not None) + logits_processor, **settings)


class Local(NamedTuple):
    address: tuple
    url: str  # without /v1
    puppet: Puppet
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic

    def post(self, route, body):
        """Return the status and the text of the reply."""
        with closing(HTTPConnection(*self.address, timeout=120)) as connection:
            connection.request("POST", route, json.dumps({"model": "m"} | body))
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextmanager
def local_server(model, tokenizer, assistant=None, slots=2, max_queue=8, processor=None, name="m", **options):
    """Serve `model` from threads of this process. `options` are those of the engine."""
    puppet, ready = Puppet(tokenizer), queue.SimpleQueue()
    assistant = {"verifier": "coupled", "engine": {"prefix_cache": True}} | (assistant or {"draft_tokens": 0})

    @contextmanager
    def open_engine():
        with standalone_engine(model, assistant, slots, **options) as (engine, puppet.factory):
            yield engine, puppet

    def run():
        try:
            service.run(listener, lambda server, _: ready.put(server))
        except BaseException as error:
            ready.put(error)

    limits = {"max_num_seqs": slots, "max_queue": max_queue, "access": Access("", True)}
    service = Service(names=[name], tokenizer=tokenizer, processor=processor, open_engine=open_engine, **limits)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        address = listener.getsockname()
        url = f"http://127.0.0.1:{address[1]}"
        (thread := threading.Thread(target=run)).start()
        if isinstance(http := ready.get(), BaseException):
            raise http
        http.config.timeout_graceful_shutdown = 1
        shared = {"api_key": "none", "max_retries": 0, "timeout": 120}
        clients = (
            openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **shared),
            anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **shared),
        )
        try:
            with clients[0], clients[1]:
                yield Local(address, url, puppet, *clients)
        finally:
            http.should_exit = True
            thread.join()


class Server(NamedTuple):
    process: subprocess.Popen
    url: str  # without /v1
    client: openai.OpenAI
    log: list[str]
    name: str  # of the model


@contextmanager
def server(*flags, launcher=(), key="none", env=None):
    command = [sys.executable, *launcher, "-m", "spec_plugins", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = []
            for line in process.stderr:
                log.append(line)
                if found := re.match(r"Serving (?P<name>.*) at (?P<url>http://127\.0\.0\.1:\d+)/v1", line):
                    break
            else:
                raise AssertionError("".join(log))
            reader = threading.Thread(target=log.extend, args=(process.stderr,))
            reader.start()
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=f"{found['url']}/v1", api_key=key, max_retries=0, timeout=120, http_client=http
            ) as client:
                yield Server(process, found["url"], client, log, found["name"])
            process.terminate()
            process.wait(60)
            reader.join()
        finally:
            process.kill()
