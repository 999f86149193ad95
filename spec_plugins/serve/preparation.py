"""Check a task, and turn it into choices for the engine."""

import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import regex

from spec_plugins.config import MIN_TEMPERATURE
from spec_plugins.engine.standalone import ONE_SEQUENCE, RequestFactory
from spec_plugins.errors import SpecPluginsError, describe
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.serve.choice import Choice, Echo
from spec_plugins.serve.encoding import Encoder
from spec_plugins.serve.errors import CONTEXT_EXCEEDED, ApiError
from spec_plugins.serve.fields import Sampling
from spec_plugins.serve.grammar import GrammarConstraint, Grammars, Schemas, call_schema
from spec_plugins.serve.parsing.calls import JsonCalls
from spec_plugins.serve.parsing.dialect import Dialect
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.processors import LogitBias, Penalties, ReasoningBudget
from spec_plugins.serve.quotes import quotable_texts
from spec_plugins.serve.scaffold import Fragment, Scaffold, fragments_by_tool
from spec_plugins.serve.task import Chat, Task, Texts
from spec_plugins.serve.usage import Usage
from spec_plugins.target import Prompt
from spec_plugins.utils.detokenizer import Detokenizer

_MAX_FORCED_CALLS = 16  # a weak model may go on calling for as long as its grammar allows


@dataclass(frozen=True, kw_only=True)
class Job:
    """A task that has passed its checks, with what its choices share."""

    task: Task
    scope: Hashable
    prompts: list[Prompt]
    settings: Mapping[str, Any]  # keywords of `generate`
    uses_prefixes: bool
    prediction: Sequence[int] = ()
    constraint: GrammarConstraint | None = None  # each choice gets a copy
    dialect: Dialect = field(default_factory=Dialect)
    opening: str = ""  # the prompt's end, which may have opened or closed the reasoning
    fragments: Mapping[str, Sequence[Fragment]] = field(default_factory=dict)  # of each tool's calls
    quotable: Sequence[int] = ()

    def num_stored(self, usage: Usage) -> int:
        """Return how many tokens a chat has added to those of its prompt that the prefix cache can give."""
        is_stored = usage.passes and self.uses_prefixes and not self.prompts[0].media
        return (usage.prompt - 1) // BLOCK_SIZE * BLOCK_SIZE - usage.cached if is_stored else 0


class Preparer:
    """Threads may share it."""

    def __init__(self, generation_config: Any, encoder: Encoder, make_request: RequestFactory) -> None:
        self.encoder = encoder
        self._make_request = make_request
        self._defaults = generation_config
        stops = generation_config.eos_token_id
        stops = [encoder.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self._stop_tokens = [token for token in dict.fromkeys(stops) if token is not None]
        self._grammars = Grammars(encoder.tokenizer, encoder.vocab_size, self._stop_tokens)

    def schemas(self, task: Task) -> Schemas | None:
        """Return what the output is held to, if anything."""
        chat = task.source
        answer = task.answer_schema
        if isinstance(chat, Texts) or (chat.required_tools is None and not (chat.tools and answer)):
            return None if answer is None else Schemas("response_format", answer, None)
        required = chat.required_tools
        functions = [function for function in chat.functions if required is None or function["name"] in required]
        if not functions:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        syntax = self.encoder.template.dialect.under_grammar(with_calls=True).calls
        assert isinstance(syntax, JsonCalls)
        max_calls = _MAX_FORCED_CALLS if chat.may_call_several and not chat.single_call else 1
        return Schemas("tools", answer if required is None else None, call_schema(functions, syntax), max_calls)

    def job(self, task: Task, schemas: Schemas | None, scope: Hashable) -> Job:
        """The `schemas` must have passed their trial."""
        self._check_sampling(task, schemas)
        job = Job(
            task=task,
            scope=scope,
            prompts=[],
            settings=self._settings(task),
            uses_prefixes=self._make_request.uses_prefixes,
            prediction=self._prediction(task),
        )
        if isinstance(task.source, Chat):
            job = self._with_chat(job, task.source, schemas)
        else:
            job = self._with_texts(job, task.source)
        if schemas is None:
            return job
        try:
            return replace(job, constraint=self._grammars.constraint(schemas, job.dialect, job.opening))
        except ValueError as error:
            raise ApiError(f"The JSON schema cannot be enforced: {error}", schemas.param) from error

    def choices(self, job: Job, row: int) -> list[Choice]:
        """Return those of one prompt, which share its prefill."""
        echo = self._echo(job, row)
        return [self._choice(job, row, copy, echo) for copy in range(job.task.n)]

    def encode_images(self, job: Job, choices: Sequence[Choice]) -> None:
        """Run a chat's images through the model's encoder, unless the target does that in its prefill."""
        try:
            prompt = self._make_request.with_images_encoded(job.prompts[0])
        except Exception as error:  # the model's own code runs here
            raise ApiError(f"The model cannot read the images ({describe(error)}).", "messages") from error
        for choice in choices:
            choice.request.prompt = prompt
        job.prompts[0] = prompt

    def _with_chat(self, job: Job, chat: Chat, schemas: Schemas | None) -> Job:
        template = self.encoder.template
        encoded = self.encoder.chat(chat)
        self._check_prompt(encoded.token_ids, job.task)
        dialect = template.dialect
        if schemas and chat.ending == "same turn":
            raise ApiError("An answer that is begun cannot be held to a schema.", schemas.param)
        if schemas:
            dialect = dialect.under_grammar(with_calls=schemas.call is not None)
        elif not chat.tools:
            dialect = dialect.without_calls()
        elif not dialect.can_call:
            raise ApiError("This model's tool calls cannot be parsed. Give tool_choice 'required'.", "tool_choice")
        opening = encoded.rendered
        if chat.ending == "same turn":
            begun = chat.messages[-1].text
            if dialect.calls and dialect.calls.opener and regex.search(dialect.calls.opener, begun):
                raise ApiError("A message that has begun a tool call cannot be continued.", "messages")
            dialect, opening = dialect.within(begun)
        prompt = replace(Prompt.of(encoded.token_ids), media=encoded.media)
        job = replace(job, prompts=[prompt], dialect=dialect, opening=opening)
        if not (chat.tools and dialect.can_call):
            return job
        write = partial(template.written_call, dialect)
        is_json = "a\\nb" in write(("probe", {"text": "a\nb"}))
        quotable = self.encoder.as_output("\n".join(quotable_texts(chat.messages, is_json)))
        return replace(job, fragments=fragments_by_tool(chat.functions, write), quotable=quotable)

    def _with_texts(self, job: Job, texts: Texts) -> Job:
        rows = self.encoder.texts(texts)
        for ids in rows:
            self._check_prompt(ids, job.task)
            self.encoder.check_ids(ids, "prompt")
        num_top = job.task.num_logprobs if texts.echo else None
        if num_top is not None and max(map(len, rows)) > (limit := self._make_request.max_scored_length):
            raise ApiError(f"This model reads a prompt in one pass, so it scores at most {limit} tokens.", "echo")
        return replace(job, prompts=[Prompt(ids, len(ids), num_top_logprobs=num_top) for ids in rows])

    def _choice(self, job: Job, row: int, copy: int, echo: Echo | None) -> Choice:
        task = job.task
        sampling = task.sampling
        prompt = job.prompts[row]
        chat = task.source if isinstance(task.source, Chat) else None
        tools = {function["name"]: function.get("parameters") or {} for function in chat.functions} if chat else {}
        parser = OutputParser(job.dialect, job.opening, tools, single_call=bool(chat and chat.single_call))
        constraint = job.constraint and job.constraint.copy()
        processors = [*_processors(sampling, prompt.length), *filter(None, [constraint])]
        if chat and chat.reasoning_budget and (reasoning := job.dialect.reasoning):
            close = self.encoder.as_output(reasoning.close)
            processors.append(ReasoningBudget(prompt.length + chat.reasoning_budget, close, parser))
        seed = random.Random(None if sampling.seed is None else f"{sampling.seed} {copy}").getrandbits(32)
        room = self.encoder.max_length - prompt.length  # `max_tokens` is a ceiling, and is cut to what is left
        length = room if task.max_tokens is None else min(room, max(1, task.max_tokens))
        try:
            request = self._make_request(
                prompt.token_ids, seed, max_new_tokens=length, logits_processor=processors, **job.settings
            )
        except (SpecPluginsError, ValueError) as error:
            raise ApiError(str(error)) from error
        request.prompt = prompt
        request.prediction = job.prediction
        request.quotable = job.quotable
        request.scope = job.scope
        if constraint or job.fragments:
            request.scaffold = Scaffold(request.output_ids, parser, job.fragments, constraint, self.encoder.as_output)
        goes_on = chat is None or chat.ending == "same turn"
        markup = job.dialect.markup
        return Choice(
            index=row * task.n + copy,
            request=request,
            parser=parser,
            detokenizer=Detokenizer(self.encoder.tokenizer, False, prompt.token_ids if goes_on else ()),
            hidden_tokens={token for token, name in self.encoder.control_tokens.special.items() if name not in markup},
            stops=task.stops,
            min_tokens=sampling.min_tokens,
            num_logprobs=task.num_logprobs,
            echo=echo,
            has_output=task.max_tokens != 0,
            owns_prompt=not copy,
        )

    def _echo(self, job: Job, row: int) -> Echo | None:
        texts = job.task.source
        if not (isinstance(texts, Texts) and texts.echo):
            return None
        given = texts.prompts[row]
        text = given if isinstance(given, str) else self.encoder.decoded(given)
        offsets = [] if job.task.num_logprobs is None else self.encoder.offsets(job.prompts[row].token_ids, text)
        return Echo(text, offsets)

    def _check_prompt(self, ids: Sequence[int], task: Task) -> None:
        max_length = self.encoder.max_length
        if not ids:
            raise ApiError("The prompt has no tokens.")
        if len(ids) + max(1, task.sampling.min_tokens) > max_length:
            message = f"This model's maximum context length is {max_length} tokens, and the prompt has {len(ids)}."
            raise ApiError(message, code=CONTEXT_EXCEEDED)  # LiteLLM knows the error by those first words

    def _check_sampling(self, task: Task, schemas: Schemas | None) -> None:
        sampling = task.sampling
        self.encoder.check_ids(list(sampling.logit_bias), "logit_bias")
        self.encoder.check_ids(sampling.stop_token_ids, "stop_token_ids")
        if task.max_tokens is not None and sampling.min_tokens > task.max_tokens:
            raise ApiError("min_tokens is more than max_tokens.", "min_tokens")
        for name in ("ignore_eos", "min_tokens") if schemas else ():
            if getattr(sampling, name):
                raise ApiError(f"{name} cannot hold where a schema ends the answer.", name)

    def _prediction(self, task: Task) -> list[int]:
        if task.prediction is None:
            return []
        max_length = self.encoder.max_length
        ids = self.encoder.checked(task.prediction, "prediction", self.encoder.as_output)
        if len(ids) > max_length:
            raise ApiError(f"prediction has {len(ids)} tokens, past the context's {max_length}.", "prediction")
        return ids

    def _settings(self, task: Task) -> dict[str, Any]:
        sampling = task.sampling

        def chosen(name: str, default: Any) -> Any:
            candidates = getattr(sampling, name), getattr(self._defaults, name), default
            return next(value for value in candidates if value is not None)

        settings: dict[str, Any] = {**ONE_SEQUENCE, "do_sample": chosen("temperature", 1.0) >= MIN_TEMPERATURE}
        if settings["do_sample"]:
            settings |= {name: float(chosen(name, 1.0)) for name in ("temperature", "top_p")}
            settings |= {"top_k": max(0, chosen("top_k", 0)), "min_p": chosen("min_p", 0.0) or None}
        settings |= {"repetition_penalty": float(chosen("repetition_penalty", 1.0)), "max_length": None}
        is_infill = isinstance(task.source, Texts) and task.source.suffix
        ends = [] if sampling.ignore_eos else [*self._stop_tokens, *(self.encoder.infill_ends if is_infill else ())]
        stop_tokens = [*ends, *sampling.stop_token_ids]
        settings |= {"eos_token_id": stop_tokens or None, "pad_token_id": 0}
        settings |= {"min_new_tokens": sampling.min_tokens} if sampling.min_tokens and stop_tokens else {}
        with_logits = task.num_logprobs is not None
        return settings | {"return_dict_in_generate": with_logits, "output_logits": with_logits}


def _processors(sampling: Sampling, prompt_length: int) -> list[Any]:
    penalties = sampling.presence_penalty, sampling.frequency_penalty
    processors: list[Any] = [Penalties(prompt_length, *penalties)] if any(penalties) else []
    return processors + ([LogitBias(sampling.logit_bias)] if sampling.logit_bias else [])
