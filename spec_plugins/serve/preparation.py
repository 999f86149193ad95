"""Turn a request's body into choices for the engine, or refuse it."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from spec_plugins.config import MIN_TEMPERATURE
from spec_plugins.engine.standalone import ONE_SEQUENCE, RequestFactory
from spec_plugins.errors import ConfigError, SpecPluginsError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.prompts.control_tokens import ControlTokens
from spec_plugins.serve.chat_template import ChatTemplate
from spec_plugins.serve.choice import Choice
from spec_plugins.serve.grammar import Grammars, Schemas, call_schema, styled
from spec_plugins.serve.parsing.calls import JsonCalls
from spec_plugins.serve.parsing.dialect import Dialect
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.parsing.turn import Tools
from spec_plugins.serve.processors import LogitBias, Penalties
from spec_plugins.serve.protocol import ApiError, ChatRequest, CompletionRequest, Sampling, text_of
from spec_plugins.utils.detokenizer import Detokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_MAX_CHARACTERS_A_TOKEN = 64  # longer text is refused before it is tokenized


@dataclass(frozen=True)
class _Task:
    """What the two routes make of their own fields."""

    prompts: Sequence[list[int]]
    max_tokens: int | None
    num_logprobs: int | None
    rendered: str = ""  # a chat's prompt; with none, the output continues the prompt's text
    dialect: Dialect = field(default_factory=Dialect)
    tools: Tools = field(default_factory=dict)
    single_call: bool = False


class Preparer:
    """Threads may share it."""

    def __init__(self, model: Any, tokenizer: Any, make_request: RequestFactory) -> None:
        self._tokenizer = tokenizer
        self._make_request = make_request
        self._max_length = make_request.max_length
        self._defaults = model.generation_config
        self._vocab_size = ModelTraits(model).config.vocab_size
        stops = self._defaults.eos_token_id
        stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self._stop_tokens = [token for token in dict.fromkeys(stops) if token is not None]
        self._grammars = Grammars(tokenizer, self._vocab_size, self._stop_tokens)
        self._control_tokens = ControlTokens(tokenizer)
        self._template = ChatTemplate(tokenizer, self._control_tokens)

    def schemas(self, body: ChatRequest | CompletionRequest) -> Schemas | None:
        """Return what the output is held to, if anything."""
        answer = _answer_schema(body)
        if isinstance(body, CompletionRequest) or not (body.forces_call or (body.offered_tools and answer)):
            return None if answer is None else Schemas("response_format", answer, None)
        name = body.tool_choice["function"]["name"] if isinstance(body.tool_choice, dict) else None
        functions = [tool["function"] for tool in body.tools if name in (None, tool["function"]["name"])]
        if not functions:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        syntax = self._template.dialect.under_grammar(with_calls=True).calls
        assert isinstance(syntax, JsonCalls)
        return Schemas("tools", None if body.forces_call else answer, call_schema(functions, syntax))

    def choices(self, body: ChatRequest | CompletionRequest, schemas: Schemas | None, scope: Hashable) -> list[Choice]:
        task = self._chat(body, schemas) if isinstance(body, ChatRequest) else self._completion(body)
        settings = self._settings(body, with_logits=task.num_logprobs is not None)
        lengths = [self._new_tokens(len(ids), task.max_tokens) for ids in task.prompts]
        prediction = self._prediction(body)
        constraints = self._constraints(schemas, task, body.num_choices) if schemas else []
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        markup = task.dialect.markup
        hidden_tokens = {token for token, name in self._control_tokens.special.items() if name not in markup}
        choices: list[Choice] = []
        for index in range(body.num_choices):
            row, copy = divmod(index, body.n)
            ids = task.prompts[row]
            seed = random.Random(None if body.seed is None else f"{body.seed} {copy}").getrandbits(32)
            processors = [*self._processors(body, len(ids)), *constraints[index : index + 1]]
            try:
                request = self._make_request(
                    ids, seed, max_new_tokens=lengths[row], logits_processor=processors, **settings
                )
            except (SpecPluginsError, ValueError) as error:
                raise ApiError(str(error)) from error
            if copy:  # the choices of one prompt share its prefill
                request.prompt = choices[-1].request.prompt
            request.prediction = prediction
            request.scope = scope
            parser = OutputParser(task.dialect, task.rendered, task.tools, task.single_call)
            detokenizer = Detokenizer(self._tokenizer, False, () if task.rendered else ids)
            choices.append(Choice(index, request, stops, parser, task.num_logprobs, detokenizer, hidden_tokens))
        return choices

    def _chat(self, body: ChatRequest, schemas: Schemas | None) -> _Task:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        rendered = self._template.prompt(body.messages, body.offered_tools, body.template_options)
        dialect = self._template.dialect
        if schemas:
            dialect = dialect.under_grammar(with_calls=schemas.call is not None)
        elif not body.offered_tools:
            dialect = dialect.without_calls()
        elif not dialect.can_call:
            raise ApiError("This model's tool calls cannot be parsed. Give tool_choice 'required'.", "tool_choice")
        functions = [tool["function"] for tool in body.offered_tools]
        return _Task(
            prompts=[self._encoded(rendered, "messages", self._control_tokens.encode)],
            max_tokens=body.max_completion_tokens or body.max_tokens,
            num_logprobs=body.top_logprobs if body.logprobs else None,
            rendered=rendered,
            dialect=dialect,
            tools={function["name"]: function.get("parameters") or {} for function in functions},
            single_call=not body.parallel_tool_calls,
        )

    def _completion(self, body: CompletionRequest) -> _Task:
        """Its prompt is the client's own markup, so a control token's name in it is that token."""
        encode = partial(self._tokenizer.encode, verbose=False)
        prompts = [self._encoded(row, "prompt", encode) if isinstance(row, str) else row for row in body.prompts]
        return _Task(prompts, body.max_tokens or _COMPLETION_TOKENS, body.logprobs)

    def _constraints(self, schemas: Schemas, task: _Task, count: int) -> list[Any]:
        try:
            return self._grammars.constraints(schemas, task.dialect, task.rendered, count)
        except ValueError as error:
            raise ApiError(f"The JSON schema cannot be enforced: {error}", schemas.param) from error

    def _prediction(self, body: Sampling) -> list[int]:
        if body.prediction is None:
            return []
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        ids = self._encoded(text_of(body.prediction.content), "prediction", encode)
        if len(ids) > self._max_length:
            raise ApiError(f"prediction has {len(ids)} tokens, past the context's {self._max_length}.", "prediction")
        return ids

    def _new_tokens(self, prompt_length: int, wanted: int | None) -> int:
        """`max_tokens` is a ceiling, so one past the context is cut to what is left."""
        room = self._max_length - prompt_length
        if room < 1:
            message = f"The prompt has {prompt_length} tokens. With its answer, the context holds {self._max_length}."
            raise ApiError(message, code="context_length_exceeded")
        return min(room, wanted or room)

    def _settings(self, body: Sampling, with_logits: bool) -> dict[str, Any]:
        def chosen(name: str, default: Any) -> Any:
            return next(
                value for value in (getattr(body, name), getattr(self._defaults, name), default) if value is not None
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

    def _encoded(self, text: str, param: str, encode: Callable[[str], list[int]]) -> list[int]:
        if len(text) > _MAX_CHARACTERS_A_TOKEN * self._max_length:
            needs = f"{param} has {len(text)} characters, and the context holds {self._max_length} tokens."
            raise ApiError(needs, param, code="context_length_exceeded")
        if any("\ud800" <= character <= "\udfff" for character in set(text)):  # from an escape in a call's arguments
            raise ApiError(f"{param} holds half of a surrogate pair.", param)
        try:
            return encode(text)
        except ConfigError as error:
            raise ApiError(str(error), param) from error


def _answer_schema(body: Sampling) -> dict[str, Any] | None:
    wanted: Any = body.response_format or {"type": "text"}
    if wanted["type"] == "text":
        return None
    details = wanted.get("json_schema", {})
    return styled(details.get("schema", {"type": "object"}), is_strict=bool(details.get("strict")))
