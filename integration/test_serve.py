"""The real `openai` client against a real server process, on a tiny model. `generate` is the reference."""

import base64
import io
import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import PIL.Image
import pydantic
import pytest
import torch
from helpers import tiny
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from serving import byte_tokenizer, local_server, save_chat_model, server
from transformers import (
    AutoProcessor,
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from spec_plugins import enable, load_model

KEY, HI = "open sesame", [{"role": "user", "content": "hi there"}]
ENDLESS = {"max_tokens": 3500, "logit_bias": {"0": -100}, "temperature": 1}
WEATHER = {"type": "object", "properties": {"day": {"$ref": "#/$defs/day"}}, "required": ["day"]}
WEATHER |= {"additionalProperties": False, "$defs": {"day": {"enum": ["mon", "tue"]}}}
CALL = {"id": "a", "type": "function", "function": {"name": "sun", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WEATHER}} for name in ("sun", "rain")]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def live(name):
    flags = ["--assistant", name, "--draft-tokens", 3, "--max-num-seqs", 4, "--max-queue", 12, "--prefill-chunk", 16]
    with server(name, *flags, key=KEY, env=os.environ | {"SPEC_PLUGINS_API_KEY": KEY}) as running:
        yield running
    assert "Traceback" not in "".join(running.log)


@pytest.fixture
def chat(live, name):
    def create(**fields):
        return live.client.chat.completions.create(
            **{"model": name, "messages": HI, "max_tokens": 24, "temperature": 0} | fields
        )

    return create


@pytest.fixture(scope="module")
def reference(name):
    model, tokenizer = enable(load_model(name), {"draft_tokens": 0}), byte_tokenizer()

    def generate(messages=HI, **settings):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(
            **inputs, **{"max_new_tokens": 24} | settings, return_dict_in_generate=True, output_logits=True
        )
        output.ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        output.text = tokenizer.decode(output.ids, skip_special_tokens=True)
        return output

    return generate


def send(live, body=None, path="/v1/chat/completions", key=KEY, **options):
    """Return the connection, with its response unread."""
    connection = HTTPConnection(live.url.removeprefix("http://"), timeout=60)
    body = json.dumps({"model": live.name} | body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"} | options)
    return connection


def fetch(*arguments, **options):
    with closing(send(*arguments, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(live, name, **labels):
    families = text_string_to_metric_families(fetch(live, path="/metrics")[1])
    samples = (each for family in families for each in family.samples if each.name == f"spec_plugins_{name}")
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never came about.")


def test_a_reply_whole_and_streamed_is_generates(chat, reference):
    expected, reply = reference(), chat(logprobs=True, top_logprobs=2)
    (choice,) = ChatCompletion.model_validate(reply.model_dump()).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (13, 24, 37)
    logprobs = torch.cat(expected.logits).log_softmax(-1).topk(2).values
    found = [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(found), logprobs)
    assert [each.logprob for each in choice.logprobs.content] == [each[0] for each in found]

    *chunks, last = (
        ChatCompletionChunk.model_validate(each.model_dump())
        for each in chat(stream=True, stream_options={"include_usage": True})
    )
    assert "".join(each.choices[0].delta.content for each in chunks) == expected.text
    assert [each.choices[0].finish_reason for each in chunks] == [None] * 23 + ["length"]
    assert [each.choices[0].delta.role for each in chunks[:2]] == ["assistant", None]
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 24, 0)


def test_completions_take_text_ids_and_several_prompts(live, name, reference):
    ids = byte_tokenizer().encode(text := "u:hi there<end>a:")
    for prompt, count in ((text, 2), (ids, 2), ([text, text], 4), ([ids], 2)):
        reply = live.client.completions.create(model=name, prompt=prompt, temperature=0, n=2, logprobs=1)
        assert [(each.index, each.text) for each in reply.choices] == list(
            enumerate([reference(max_new_tokens=16).text] * count)
        )
        assert reply.usage.prompt_tokens == len(ids) * count // 2
    assert len(reply.choices[0].logprobs.token_logprobs) == len(reply.choices[0].logprobs.text_offset) == 16
    chunks = live.client.completions.create(model=name, prompt=text, temperature=0, stream=True)
    assert "".join(each.choices[0].text for each in chunks) == reply.choices[0].text
    assert [each.id for each in live.client.models.list()] == [name] == [live.client.models.retrieve(name).id]


def test_stop_strings_are_cut_and_never_leak_into_a_stream(chat):
    letters = {"logit_bias": {str(token): 30 for token in byte_tokenizer().encode("abcdefgh")}}
    whole = chat(**letters).choices[0].message.content
    stops = [whole[9:13], whole[2:4] + "!"]
    reply = chat(stop=stops, **letters)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        whole[: whole.index(stops[0])],
        "stop",
    )
    assert reply.usage.completion_tokens == whole.index(stops[0]) + 4
    assert (
        "".join(each.choices[0].delta.content for each in chat(stop=stops, stream=True, **letters))
        == reply.choices[0].message.content
    )
    assert chat(stop=whole[-2:] + "!", **letters).choices[0].message.content == whole
    ended = chat(logit_bias={"0": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_penalties_and_biases_are_openais(chat, reference):
    def by_the_book(ids, scores):
        scores = scores.clone()
        for token in set(answer := ids[0, 13:].tolist()):
            scores[0, token] -= 0.3 * answer.count(token) - 1.5
        scores[0, 70] += 1
        return scores

    reply = chat(presence_penalty=-1.5, frequency_penalty=0.3, logit_bias={"70": 1})
    assert reply.choices[0].message.content == reference(logits_processor=[by_the_book]).text != reference().text


def test_json_schemas_and_forced_tool_calls(chat):
    class Pet(pydantic.BaseModel, extra="forbid"):
        legs: int = pydantic.Field(ge=0, le=8)
        tame: bool

    shape = {"type": "json_schema", "json_schema": {"name": "pet", "schema": Pet.model_json_schema()}}
    for choice in chat(response_format=shape, temperature=1, n=3, max_tokens=60).choices:
        assert Pet.model_validate_json(choice.message.content) and choice.finish_reason == "stop"
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    named = {"type": "function", "function": {"name": "rain"}}
    for tool_choice, names in (("required", {"sun", "rain"}), (named, {"rain"})):
        (choice,) = ChatCompletion.model_validate(
            chat(tools=TOOLS, tool_choice=tool_choice, max_tokens=80).model_dump()
        ).choices
        (call,) = choice.message.tool_calls
        assert call.function.name in names and json.loads(call.function.arguments)["day"] in ("mon", "tue")
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    loose = [
        {
            "type": "function",
            "function": {"name": "sun", "description": None, "parameters": WEATHER | {"minContains": 1}},
        }
    ]
    assert chat(tools=loose, tool_choice="required", max_tokens=80).choices[0].message.tool_calls
    either = chat(tools=TOOLS, response_format=shape, temperature=2, seed=1, n=12, max_tokens=80).choices
    assert {each.finish_reason for each in either} == {"stop", "tool_calls"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    assert (
        chat(messages=[*HI, choice.message, result], tools=TOOLS, tool_choice="none").usage.prompt_tokens == 13 + 21 + 2
    )


def test_a_prediction_is_counted_and_changes_nothing(chat):
    letters = {"logit_bias": {str(token): 30 for token in byte_tokenizer().encode("abcdefghijklmnop")}}
    text = chat(**letters).choices[0].message.content
    reply = chat(prediction={"type": "content", "content": f"{text[:10]}XYZ{text[10:]}"}, **letters)
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert details.accepted_prediction_tokens > 8 > chat().usage.completion_tokens_details.accepted_prediction_tokens


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"assistant": "ngram"}, 400, "assistant"),
        ({"assistant": None}, 400, "assistant"),
        ({"generation_config": "{}"}, 400, "generation_config"),
        ({"reasoning_effort": "a lot"}, 400, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": True}}, 400, "chat_template_kwargs.chat_template"),
        ({"model": "./other"}, 404, "model"),
        ({"n": 17}, 400, "n"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": "a" * 4096}]}, 400, None),
        ({"messages": HI * 2049}, 400, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL] * 2049}]}, 400, "messages"),
        ({"tools": [{"type": "function", "function": {}}]}, 400, "tools.0.function.name"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"logit_bias": {"257": 1}}, 400, "logit_bias"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "A"}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 300_000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content.0.type"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 3}}}},
            400,
            "response_format",
        ),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": [1] * 500_000}, 400, "messages.0"),
        ({"prediction": {"type": "content", "content": "a" * 5000}}, 400, "prediction"),
        ({"user": "a" * (4 << 20)}, 413, None),
    ],
)
def test_a_refusal_has_openais_shape_and_names_the_field(live, fields, status, param):
    found, text = fetch(live, {"messages": HI} | fields)
    error = json.loads(text)["error"]
    assert (found, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert 10 < len(error["message"]) <= 500


def test_other_refusals(live):
    for body in ("", "[1]", "{", "[" * 10_000, b"\xff"):
        assert fetch(live, body)[0] == 400
    for prompt in ("", [], [-1], [[257]], [True], ["a"] * 2049):
        assert fetch(live, {"prompt": prompt}, "/v1/completions")[0] == 400
    assert fetch(live, iter([b" " * (1 << 20)] * 5))[0] == 413  # chunked, so with no stated length
    assert [fetch(live, path=path, key="wrong")[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
    assert fetch(live, {"messages": HI}, key="")[0] == 401
    assert "error" in json.loads(fetch(live, path="/docs")[1])
    assert fetch(live, {"messages": HI, "max_tokens": 1, "user": "me", "tools": None, "store": False})[0] == 200


def test_a_deep_schema_is_refused_and_the_server_lives_on(chat):
    kinds = {f"d{index}": {"properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}} for index in range(3000)}
    deep = {"$defs": kinds | {"d3000": {}}, "$ref": "#/$defs/d0"}
    with pytest.raises(openai.BadRequestError, match="nested too deeply"):
        chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": deep}})
    with pytest.raises(openai.BadRequestError, match="nested too deeply"):
        chat(tools=[{"type": "function", "function": {"name": "a", "parameters": deep}}], tool_choice="required")
    assert chat().choices[0].finish_reason == "length"


def test_keys_and_origins_on_the_command_line(name):
    def cached(key):
        reply = fetch(live, {"prompt": "a" * 40, "max_tokens": 1}, "/v1/completions", key)
        return json.loads(reply[1])["usage"]["prompt_tokens_details"]["cached_tokens"]

    with server("--model", name, "--api-key", "one", "two", "--allow-origin", "http://localhost:3000/") as live:
        assert [cached(key) for key in ("one", "two", "one")] == [0, 0, 32]
        assert fetch(live, path="/v1/models", key="one", Origin="http://other.example")[0] == 403
        with closing(send(live, path="/v1/models", key="two", Origin="http://localhost:3000")) as connection:
            assert connection.getresponse().getheader("Access-Control-Allow-Origin") == "http://localhost:3000"


def test_with_no_key_only_the_servers_own_names_reach_it(name):
    with server("--model", name, "--allow-host", "proxy.example") as live:
        for path in ("/v1/models", "/metrics", "/health"):
            hosts = ("localhost", "proxy.example", "other.example")
            assert [fetch(live, path=path, Host=host)[0] for host in hosts] == [200, 200, 403]
        assert fetch(live, {"messages": HI}, Origin="null")[0] == 403


def test_a_reply_does_not_depend_on_its_neighbours_or_on_the_prefix_cache(chat, reference):
    def ask(seed):
        messages = [{"role": "user", "content": "the same start " * (seed % 4) + "abcdefg"[: seed % 7] + "?"}]
        reply = chat(
            messages=messages, temperature=seed % 2, seed=seed, max_tokens=8 + seed, logprobs=True, n=1 + (seed == 5)
        )
        assert seed % 2 or reply.choices[0].message.content == reference(messages, max_new_tokens=8 + seed).text
        return [choice.model_dump() for choice in reply.choices]

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(24)))
    assert together == list(map(ask, range(24)))
    assert together[5][0]["message"] != together[5][1]["message"]
    assert len({chat(temperature=1).choices[0].message.content for _ in range(3)}) > 1


def test_a_full_queue_refuses_and_clients_that_leave_free_their_slots(live, chat):
    aborted = metric(live, "finished_total", reason="abort")
    holders = [send(live, {"messages": HI, "n": 8, "stream": stream} | ENDLESS) for stream in (False, True)]
    until(lambda: (metric(live, "running"), metric(live, "waiting")) == (4, 12))
    with pytest.raises(openai.RateLimitError):
        chat()
    for connection in holders:
        connection.close()
    until(lambda: metric(live, "running") + metric(live, "waiting") == 0)
    assert metric(live, "finished_total", reason="abort") == aborted + 16
    assert chat().choices[0].finish_reason == "length"
    assert (
        metric(live, "drafted_by_position_total", position="2")
        >= metric(live, "accepted_by_position_total", position="2")
        > 0
    )
    assert metric(live, "time_to_first_token_seconds_count") > metric(live, "latency_seconds_count") > 0


def test_a_client_that_reads_nothing_holds_no_slot_past_its_answer(live):
    ended = metric(live, "finished_total", reason="length")
    body = (
        {"messages": HI, "stream": True, "logprobs": True, "top_logprobs": 20, "n": 4} | ENDLESS | {"max_tokens": 400}
    )
    with closing(send(live, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        until(lambda: metric(live, "finished_total", reason="length") == ended + 4)


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_lets_running_requests_finish_also_on_a_sharded_target(name, processes, reference):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address] * (processes > 1)
    flags = ["--model", name, "--assistant", name, "--prefill-chunk", 8]
    with server(*flags, launcher=launcher, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as live:

        def ask(seed):
            messages = [{"role": "user", "content": "a shared start " + "xyz" * random.Random(seed).randint(0, 9)}]
            reply = live.client.chat.completions.create(
                model=name, messages=messages, temperature=0, max_tokens=5 + seed
            )
            assert reply.choices[0].message.content == reference(messages, max_new_tokens=5 + seed).text
            return reply.usage.prompt_tokens_details.cached_tokens

        with ThreadPoolExecutor(3) as pool:
            assert max(pool.map(ask, range(6))) > 15
        stream = live.client.chat.completions.create(
            model=name, messages=HI, stream=True, **ENDLESS | {"max_tokens": 100}
        )
        next(stream)
        live.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 98 + ["length"]
        assert live.process.wait(60) == 0 or processes > 1  # torchrun reports the signal as its own end
    assert "A request failed" not in "".join(live.log)


def test_a_small_kv_cache_preempts_and_refuses_only_what_could_never_fit(name):
    def answer(seed, prompt="hi"):
        settings = {"max_tokens": 150, "logit_bias": {"0": -100}, "seed": seed, "logprobs": 1}
        return live.client.completions.create(model=name, prompt=prompt, **settings).choices[0]

    with server("--model", name, "--assistant", "none", "--kv-cache-gb", 256 * 512 / 2**30) as live:
        assert any("No request gets over 255 tokens" in line for line in live.log)
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(answer, range(6)))
        assert metric(live, "preemptions_total")
        assert together == list(map(answer, range(6)))
        with pytest.raises(openai.BadRequestError, match="length is 255"):
            answer(0, "x" * 255)


def test_an_image_reaches_a_real_model_in_each_protocol_as_it_does_through_generate():
    model_name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, processor = load_model(model_name, dtype="float32"), AutoProcessor.from_pretrained(model_name)
    processor.image_processor.do_image_splitting = False
    picture, file = PIL.Image.new("RGB", (64, 48), "green"), io.BytesIO()
    picture.save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": "Which colour is it?"}
    messages = [{"role": "user", "content": [{"type": "image", "image": picture}, text]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    expected = processor.decode(output, skip_special_tokens=True)
    assert "green" in expected.lower()

    def chat(*parts):
        messages = [{"role": "user", "content": parts}]
        return live.openai.chat.completions.create(model="m", messages=messages, max_tokens=6, temperature=0)

    processor.tokenizer.chat_template = processor.chat_template
    with local_server(model, processor.tokenizer, processor=processor) as live:
        image = {"type": "image_url", "image_url": {"url": url}}
        assert chat(image, text).choices[0].message.content == expected
        parts = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
        fields = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 6, "temperature": 0}
        assert live.openai.responses.create(model="m", **fields).output_text == expected
        parts = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, text]
        fields = {"messages": [{"role": "user", "content": parts}], "max_tokens": 6, "extra_body": {"temperature": 0}}
        assert live.anthropic.messages.create(model="m", **fields).content[0].text == expected

        chat(image, text | {"text": "What is <image>?"})
        assert live.puppet.prompts[-1].count("<image>") == 64 + 1 and "What is <image>?" in live.puppet.prompts[-1]
        for wrong, cause in (
            (url[:60], "damaged"),
            ("data:image/png;base64,YQ==", "none of PNG"),
            (live.url, "no URL"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                chat({"type": "image_url", "image_url": {"url": wrong}})


def test_the_command_serves_images_on_the_native_runner_and_keeps_their_blocks_over_a_restart(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    text_config = tiny(vocab_size=258, eos_token_id=0).config
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision_config = CLIPVisionConfig(**sizes, image_size=32, patch_size=4)
    model = LlavaForConditionalGeneration(
        LlavaConfig(vision_config=vision_config, text_config=text_config, image_token_index=257)
    ).eval()
    template = "{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    resizer = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = LlavaProcessor(
        resizer,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        chat_template=template,
        num_additional_image_tokens=1,
    )
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")

    def ask(colour):
        picture, file = PIL.Image.new("RGB", (40, 32), colour), io.BytesIO()
        picture.save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "Well?"}]}]
        reply = live.client.chat.completions.create(
            model="tiny", messages=messages, temperature=0, max_tokens=1, logprobs=True
        )
        logits = model(**processor(picture, "<image>Well?", return_tensors="pt")).logits[0, -1]
        logprob = reply.choices[0].logprobs.content[0].logprob
        assert logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-5)
        return reply.usage.prompt_tokens_details.cached_tokens, logprob

    flags = tmp_path / "model", "--served-model-name", "tiny", "--prefix-cache-dir", tmp_path / "prefixes"
    with server(*flags) as live:
        assert any("native runner" in line for line in live.log)
        _, logprob = ask("red")
    with server(*flags) as live:
        assert (ask("blue")[0], ask("red")) == (0, (64, logprob))
