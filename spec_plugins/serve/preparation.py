"""Turn a request's body into choices for the engine, or refuse it."""

import json
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from spec_plugins.config import MIN_TEMPERATURE
from spec_plugins.engine.standalone import ONE_SEQUENCE, MakeRequest
from spec_plugins.errors import SpecPluginsError, describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.serve import tool_calls
from spec_plugins.serve.choice import Choice
from spec_plugins.serve.processors import JsonSchemas, LogitBias, Penalties
from spec_plugins.serve.protocol import (
    MAX_CHOICES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    Message,
    Sampling,
    text_of,
)
from spec_plugins.serve.tool_calls import FreeCalls, JsonCall, PlainText

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_MAX_CHARACTERS_A_TOKEN = 64  # longer text is refused before it is tokenized


class Schema(NamedTuple):
    param: str  # the field that it came from
    schema: dict[str, Any]
    is_strict: bool = True


class Preparer:
    """Threads may share it."""

    def __init__(self, model: Any, tokenizer: Any, make_request: MakeRequest, max_model_len: int) -> None:
        self._tokenizer, self._make_request, self._max_length = tokenizer, make_request, max_model_len
        self._defaults, self._vocab_size = model.generation_config, ModelTraits(model).config.vocab_size
        stops = self._defaults.eos_token_id
        stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self._stop_tokens = [each for each in dict.fromkeys(stops) if each is not None]
        self._schemas = JsonSchemas(tokenizer, self._vocab_size, self._stop_tokens)
        self._response_template = tool_calls.response_template(tokenizer, model.config)

    def chat(self, body: ChatRequest) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        tools = [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools]
        prompt, schema = self._rendered(body, tools), _schema(body)
        if tools and prompt == self._rendered(body, []):
            raise ApiError("tools: this model's chat template does not show it any.", "tools")
        parser: Callable[[], PlainText] = PlainText
        is_forced = body.tool_choice not in ("none", "auto")
        if is_forced or (tools and schema):
            name = body.tool_choice["function"]["name"] if isinstance(body.tool_choice, dict) else None
            if not (allowed := [tool for tool in tools if name in (None, tool["function"]["name"])]):
                raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
            answer = None if is_forced or not schema else schema.schema
            is_strict = answer is not None or any(tool["function"].get("strict") for tool in allowed)
            parser = partial(JsonCall, {tool["function"]["name"] for tool in allowed})
            schema = Schema("tools", tool_calls.call_schema(allowed, answer), is_strict)
        elif tools and self._response_template is None:
            raise ApiError("This model's tool calls cannot be parsed. Give tool_choice 'required'.", "tool_choice")
        elif tools:
            parser = partial(FreeCalls, self._response_template, prompt, tools)
        ids, logprobs = self._encoded(prompt, "messages"), body.top_logprobs if body.logprobs else None
        limit = body.max_completion_tokens or body.max_tokens
        return self._choices(body, [ids], limit, logprobs, schema, parser, single_call=not body.parallel_tool_calls)

    def completion(self, body: CompletionRequest) -> list[Choice]:
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(f"n times the number of prompts may be at most {MAX_CHOICES}.", "n")
        rows = [self._encoded(each, "prompt", special=True) if isinstance(each, str) else each for each in prompts]
        choices = self._choices(body, rows, body.max_tokens or _COMPLETION_TOKENS, body.logprobs, _schema(body))
        for choice in choices:
            choice.continue_text(rows[choice.index // body.n])
        return choices

    def _choices(
        self,
        body: Sampling,
        prompts: Sequence[list[int]],
        max_tokens: int | None,
        logprobs: int | None,
        schema: Schema | None,
        parser: Callable[[], PlainText] = PlainText,
        single_call: bool = False,
    ) -> list[Choice]:
        settings, count = self._settings(body, with_logits=logprobs is not None), len(prompts) * body.n
        lengths = [self._new_tokens(len(ids), max_tokens) for ids in prompts]
        try:
            constraints = self._schemas.constraints(schema.schema, count, schema.is_strict) if schema else []
        except ValueError as error:
            raise ApiError(f"The JSON schema cannot be enforced: {error}", schema and schema.param) from error
        prediction = self._encoded(text_of(body.prediction.content), "prediction") if body.prediction else []
        if len(prediction) > self._max_length:
            raise ApiError(
                f"prediction has {len(prediction)} tokens, past the context's {self._max_length}.", "prediction"
            )
        stops, choices = [body.stop] if isinstance(body.stop, str) else body.stop, []
        for index in range(count):
            ids, length = prompts[index // body.n], lengths[index // body.n]
            seed = (
                random.getrandbits(32)
                if body.seed is None
                else random.Random(f"{body.seed} {index % body.n}").getrandbits(32)
            )
            processors = [*self._processors(body, len(ids)), *constraints[index : index + 1]]
            try:
                request = self._make_request(ids, seed, max_new_tokens=length, logits_processor=processors, **settings)
            except (SpecPluginsError, ValueError) as error:
                raise ApiError(str(error)) from error
            request.prediction = prediction
            choices.append(Choice(index, request, stops, parser(), logprobs, single_call, self._tokenizer))
        return choices

    def _new_tokens(self, prompt_length: int, wanted: int | None) -> int:
        if prompt_length + (wanted or 1) > self._max_length:
            needs = f"The prompt has {prompt_length} tokens" + (f", and max_tokens is {wanted}" if wanted else "")
            raise ApiError(f"{needs}. The context holds {self._max_length}.", code="context_length_exceeded")
        return wanted or self._max_length - prompt_length

    def _settings(self, body: Sampling, with_logits: bool) -> dict[str, Any]:
        def chosen(name: str, default: Any) -> Any:
            return next(
                each for each in (getattr(body, name), getattr(self._defaults, name), default) if each is not None
            )

        settings: dict[str, Any] = {**ONE_SEQUENCE, "do_sample": chosen("temperature", 1.0) >= MIN_TEMPERATURE}
        if settings["do_sample"]:
            settings |= {name: float(chosen(name, 1.0)) for name in ("temperature", "top_p")}
            settings |= {"top_k": max(0, chosen("top_k", 0)), "min_p": chosen("min_p", 0.0) or None}
        settings |= {"repetition_penalty": float(chosen("repetition_penalty", 1.0)), "max_length": None}
        settings |= {"eos_token_id": self._stop_tokens or None, "pad_token_id": 0}
        return settings | {"return_dict_in_generate": with_logits, "output_logits": with_logits}

    def _processors(self, body: Sampling, prompt_length: int) -> list[Any]:
        if not all(0 <= token < self._vocab_size for token in body.logit_bias):
            raise ApiError(f"logit_bias takes token ids from 0 to {self._vocab_size - 1}.", "logit_bias")
        penalties = body.presence_penalty, body.frequency_penalty
        processors: list[Any] = [Penalties(prompt_length, *penalties)] if any(penalties) else []
        return processors + ([LogitBias(body.logit_bias)] if body.logit_bias else [])

    def _rendered(self, body: ChatRequest, tools: list[Any]) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        messages, options = list(map(_for_template, body.messages)), dict[str, Any](body.chat_template_kwargs.items())
        if "tool_calls" not in str(self._tokenizer.chat_template):
            messages = list(map(tool_calls.with_calls_as_text, messages))
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # a template may raise anything
            raise ApiError(
                f"The model's chat template refuses the messages ({describe(error)}).", "messages"
            ) from error

    def _encoded(self, text: str, param: str, special: bool = False) -> list[int]:
        if len(text) > _MAX_CHARACTERS_A_TOKEN * self._max_length:
            needs = f"{param} has {len(text)} characters, and the context holds {self._max_length} tokens."
            raise ApiError(needs, param, code="context_length_exceeded")
        if any("\ud800" <= each <= "\udfff" for each in set(text)):  # from an escape in a call's arguments
            raise ApiError(f"{param} holds half of a surrogate pair.", param)
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)


def _schema(body: Sampling) -> Schema | None:
    wanted: Any = body.response_format or {"type": "text"}
    schema = wanted.get("json_schema", {}).get("schema", {"type": "object"})
    return None if wanted["type"] == "text" else Schema("response_format", schema)


def _for_template(message: Message) -> dict[str, Any]:
    """Templates know no developer, and want a call's arguments as an object."""
    plain: Any = message.model_dump(exclude_none=True) | {"content": text_of(message.content)}
    for call in plain.get("tool_calls", ()):
        with suppress(RecursionError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return plain | ({"role": "system"} if message.role == "developer" else {})
