"""The fields that agents and harnesses send, and the routes for tokens."""

import json
import re
import threading
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import openai
import pytest
import torch
from chat_templates import TEMPLATES, pipeline, tokenizer_with
from helpers import tiny
from serving import byte_tokenizer, local_server

from spec_plugins.engine.core import Engine
from spec_plugins.serve.errors import ApiError

pytestmark = pytest.mark.slow

USER = [{"role": "user", "content": "Go on."}]


def complete(server, reply=None, extra=None, **fields):
    server.puppet.reply = reply
    return server.openai.completions.create(
        **{"model": "m", "prompt": "a", "temperature": 0} | fields, extra_body=extra
    )


def test_ignore_eos_min_tokens_and_stop_token_ids(server):
    def outcome(stop=None, **extra):
        reply = complete(server, "ab.cd.e", extra, stop=stop, max_tokens=12)
        return reply.choices[0].text[:7], reply.choices[0].finish_reason, reply.usage.completion_tokens

    dot = server.puppet.tokenizer.encode(".")
    assert outcome() == ("ab.cd.e", "stop", 8)
    assert outcome(ignore_eos=True) == ("ab.cd.e", "length", 12)
    assert outcome(min_tokens=10) == ("ab.cd.e", "stop", 11)
    assert outcome(stop_token_ids=dot) == outcome(stop_token_ids=dot, ignore_eos=True) == ("ab", "stop", 3)
    assert outcome(stop=".", min_tokens=3) == ("ab.cd", "stop", 6)
    assert outcome(stop_token_ids=dot, min_tokens=3)[1:] == ("stop", 6)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"min_tokens": 17}, "min_tokens"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"suffix": "b"}, "suffix"),
        ({"prompt": ["a"] * 2049}, "prompt"),
        ({"prompt": [[1]] * 40 + [[-1]], "stream": True}, "prompt"),
    ],
)
def test_what_cannot_hold_is_refused_before_any_output(server, fields, param):
    status, text = server.post("/v1/completions", {"prompt": "a"} | fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)


def test_more_prompts_than_the_queue_holds_take_turns(server):
    prompts = [f"{number}?" for number in range(25)]
    reply = complete(server, lambda prompt: prompt[::-1], prompt=prompts, n=2)
    assert [(choice.index // 2, choice.text[::-1]) for choice in reply.choices[::2]] == list(enumerate(prompts))
    assert reply.usage.prompt_tokens == len("".join(prompts))


def test_each_chunk_can_have_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(server, "abc", prompt="ab", stream=True, stream_options=options)
    assert [(chunk.usage.prompt_tokens, chunk.usage.total_tokens) for chunk in chunks] == [
        (2, total) for total in (3, 4, 5, 6, 6)
    ]


@pytest.mark.parametrize("fused", [True, False])
def test_echo_gives_the_models_own_logprobs_of_a_prompt_even_if_it_is_cached(fused):
    model, tokenizer = tiny(vocab_size=257, initializer_range=0.1), byte_tokenizer()
    text = "Ünder the <end> bridge, " * 3
    ids = tokenizer.encode(text)
    logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    engine = {"prefix_cache": True, "fused": fused}
    with local_server(model, tokenizer, {"drafter": "ngram", "engine": engine}, prefill_chunk=5) as server:
        plain = complete(server, prompt=text, max_tokens=3).choices[0].text
        for prompt, max_tokens in ((text, 3), (ids, 0)):
            reply = complete(server, prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, n=2)
            first, second = reply.choices
            found = first.logprobs
            assert (first.text, found) == (text + plain * bool(max_tokens), second.logprobs)
            assert (len(found.tokens), reply.usage.completion_tokens) == (len(ids) + max_tokens, 2 * max_tokens)
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            assert (found.text_offset[:4], found.text_offset[11:13]) == ([0, 0, 1, 2], [10, 15])
            torch.testing.assert_close(
                torch.tensor(
                    [
                        found.token_logprobs[1 : len(ids)],
                        [max(top.values()) for top in found.top_logprobs[1 : len(ids)]],
                    ]
                ),
                torch.stack([logprobs[range(len(ids) - 1), ids[1:]], logprobs.amax(-1)]),
            )
        # A harness drops the last entry, which must be the output's even if that is only the end.
        assert complete(server, "", prompt="ab", echo=True, logprobs=0).choices[0].logprobs.tokens == [
            "a",
            "b",
            "<end>",
        ]
        assert "".join(chunk.choices[0].text for chunk in complete(server, "cd", echo=True, stream=True)) == "acd"


def test_a_suffix_fills_in_between_two_texts_that_stay_text():
    tokenizer = tokenizer_with(TEMPLATES["hermes"])
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    with pipeline(tokenizer) as server:
        assert server.ask("b<|file_sep|>d", prompt="a{0}", suffix="<|fim_middle|>c")["text"] == "b"
    assert server.prompt == "<|fim_prefix|>a{0}<|fim_suffix|><|fim_middle|>c<|fim_middle|>"
    assert len(server.prompts[-1]) == 3 + len("a{0}<|fim_middle|>c")


def test_a_template_gets_the_variables_that_it_reads_as_text():
    source = "{{ persona }}|{{ documents | tojson }}|{{ thinking }}{{ messages[0].content }}<|eos|>"
    with pipeline(tokenizer_with(source)) as server:
        variables = {"persona": "<|eos|>", "documents": [{"text": "a"}], "unread": 1}
        server.ask(chat_template_kwargs=variables, reasoning_effort="low")
        assert server.prompt == '<|eos|>|[{"text": "a"}]|TrueGo on.<|eos|>'
        assert server.prompts[-1].count(server.tokenizer.eos_token_id) == 1
        for name in ("chat_template", "messages", "tokenize", "tools"):
            with pytest.raises(ApiError, match="sets that itself"):
                server.ask(chat_template_kwargs={name: "a"})


def test_a_template_that_reads_only_lists_of_parts_gets_every_text():
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"
    with pipeline(tokenizer_with(source)) as server:
        server.ask(messages=[{"role": "system", "content": "Hi."}, *USER])
    assert server.prompt == "Hi.;Go on.;"


def test_a_late_system_message_leaves_the_start_of_the_prompt_as_it_was():
    messages = [{"role": "system", "content": "Hi."}, *USER]
    with pipeline("xml_thinking") as server:
        server.ask(messages=messages, add_generation_prompt=False)
        before = server.prompt
        server.ask(messages=[*messages, {"role": "system", "content": "Hurry."}], add_generation_prompt=False)
    assert server.prompt == before + "<|user|>Hurry.<|eos|>"


def test_a_final_message_can_be_continued(server):
    server.puppet.reply = "<think>is"
    fields = {"model": "m", "messages": [*USER, {"role": "assistant", "content": "Par"}]}
    reply = server.openai.chat.completions.create(**fields, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == "<think>is" and server.puppet.prompts[-1].endswith("<|assistant|>Par")
    with pytest.raises(openai.BadRequestError, match="excludes"):
        both = {"continue_final_message": True, "add_generation_prompt": True}
        server.openai.chat.completions.create(**fields, extra_body=both)


def test_tokenize_gives_what_the_model_would_read_and_detokenize_undoes_it(server):
    def post(route, **body):
        status, text = server.post(route, body)
        return json.loads(text) if status == 200 else status

    tokens = post("/tokenize", prompt="é<|user|>")
    assert (tokens["count"], tokens["max_model_len"]) == (3, 2048)
    assert post("/detokenize", tokens=tokens["tokens"]) == {"prompt": "é<|user|>"}
    server.openai.chat.completions.create(model="m", messages=USER, max_tokens=1)
    assert post("/detokenize", tokens=post("/tokenize", messages=USER)["tokens"])["prompt"] == server.puppet.prompts[-1]
    assert post("/tokenize") == post("/tokenize", prompt="a", messages=USER) == post("/detokenize", tokens=[-1]) == 400


@pytest.mark.parametrize(
    ("route", "keep_alive"),
    [("chat/completions", ": keep-alive"), ("responses", "event: response.in_progress"), ("messages", "event: ping")],
)
def test_a_stream_is_kept_alive_while_its_prompt_is_read(server, route, keep_alive, monkeypatch):
    """The prefill waits until the client has had three keep-alives."""
    heard = threading.Event()
    prefill = Engine._prefill
    monkeypatch.setattr("spec_plugins.serve.running.TICK_SECONDS", 0.01)
    monkeypatch.setattr(Engine, "_prefill", lambda *arguments: heard.wait(60) and prefill(*arguments))
    server.puppet.reply = "Z"
    body = {"input": "a"} if route == "responses" else {"messages": USER, "max_tokens": 5}
    with closing(HTTPConnection(*server.address, timeout=30)) as connection:
        connection.request("POST", f"/v1/{route}", json.dumps({"model": "m", "stream": True} | body))
        response = connection.getresponse()
        assert len(list(islice((line for line in response if line.decode().startswith(keep_alive)), 3))) == 3
        heard.set()
        assert b'"Z"' in response.read()


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server, capfd):
    complete(server, "answer", prompt="secret")
    server.post("/v1/completions", {"prompt": "a", "secret": 1})
    answered, refused = capfd.readouterr().err.splitlines()[-2:]
    assert re.fullmatch(r"\S+ /v1/completions 400 in [\d.]+ s", refused)
    rates = r"prompt: 6 tokens, 0 cached, [\d.]+/s \| output: 7 tokens, [\d.]+/s, [\d.]+ per target pass"
    assert re.fullmatch(rf"\S+ /v1/completions 200 in [\d.]+ s \| {rates}", answered)
