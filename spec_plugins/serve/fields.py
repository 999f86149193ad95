"""What the request bodies of all protocols share: limits, sampling fields and parsing."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from spec_plugins.serve.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20  # for a model that takes images
MAX_N = 16
MAX_CHOICES = 2048  # `n`, times the number of prompts
MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256
MAX_BIASES = 1024
MAX_MESSAGES = 2048  # and as many calls in them: some templates take a time that grows with the square of that
_MAX_FAULTS = 1000

Json = dict[str, Any]
T = TypeVar("T")
Parsed = TypeVar("Parsed", bound=BaseModel)
Items = Annotated[list[T], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
TokenId = Annotated[int, Field(strict=True)]


class Strict(BaseModel):
    """A field that is not listed is refused, unless it is null or `ignored`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()  # these cannot change the answer

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {  # a client that means to choose the drafter is told that it cannot, whatever it gives
            key: value for key, value in body.items() if key == "assistant" or not (value is None or key in cls.ignored)
        }


class Sampling(Strict):
    """Every protocol takes these. A setting that is not given is the model's own, or else OpenAI's default."""

    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: Items[TokenId] = Field([], max_length=MAX_STOP_TOKENS)


def parse(kind: type[Parsed], body: bytes | bytearray | str) -> Parsed:
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        if invalid.error_count() > _MAX_FAULTS:  # listing them would take seconds
            raise ApiError(f"The body has {invalid.error_count()} unknown fields or wrong values.") from None
        errors = invalid.errors(include_input=False, include_url=False)
        in_first_field = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
        error = max(in_first_field, key=lambda error: len(error["loc"]))
        # A member of a union is named in the location too, and is no part of the body.
        path = [str(part) for part in error["loc"] if isinstance(part, int) or (part.islower() and part.isidentifier())]
        param = ".".join(path) or "".join(map(str, error["loc"][:1])) or None
        cause = "this server does not take that field" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(f"{param or 'The body'}: {cause}.", param) from invalid
