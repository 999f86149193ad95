"""A tiny chat model, and `spec-plugins serve` as a process of its own."""

import re
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import openai
from helpers import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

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


class Server(NamedTuple):
    process: subprocess.Popen
    url: str  # without /v1
    client: openai.OpenAI
    log: list[str]


@contextmanager
def server(*flags, launcher=(), key="none", env=None):
    command = [sys.executable, *launcher, "-m", "spec_plugins", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = []
            for line in process.stderr:
                log.append(line)
                if found := re.match(r"Serving .* at (http://127\.0\.0\.1:\d+)/v1", line):
                    break
            else:
                raise AssertionError("".join(log))
            reader = threading.Thread(target=log.extend, args=(process.stderr,))
            reader.start()
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=f"{found[1]}/v1", api_key=key, max_retries=0, timeout=120, http_client=http
            ) as client:
                yield Server(process, found[1], client, log)
            process.terminate()
            process.wait(60)
            reader.join()
        finally:
            process.kill()
