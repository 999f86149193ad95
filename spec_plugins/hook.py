"""`enable` and `disable`: put the `assistant=` argument on a model's `generate`, and take it off."""

import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from transformers import GenerationMixin
from transformers.utils import ModelOutput

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import Resources
from spec_plugins.engine.support import check_supported
from spec_plugins.errors import ConfigError, UnsupportedError
from spec_plugins.generate.decoding import Decoding
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plugins.resolve import resolve
from spec_plugins.runner.ranks import Ranks
from spec_plugins.stats import publish

Model = TypeVar("Model")

_STANDARD = inspect.signature(GenerationMixin.generate).parameters
_CONTINUOUS_BATCHING = ("generate_batch", "init_continuous_batching")


def enable(model: Model, assistant: Any = None) -> Model:
    """Let `model.generate` take `assistant=`, with this one as its default. Returns `model`."""
    base = _base(model)
    if not isinstance(base, GenerationMixin):
        raise ConfigError(f"enable takes a transformers model that can generate, not {type(model).__name__}.")
    current = vars(base).get("generate")
    hook = current if isinstance(current, Generate) else Generate(base, current)
    hook.set_default(assistant)
    compat.keep_custom_keys(base.generation_config)
    base.generate = hook
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, and free the draft models and quantized copies that were built for `model`. Returns it."""
    base = _base(model)
    hook = vars(base).get("generate")
    if isinstance(hook, Generate):
        hook.remove()
    return model


def _base(model: Any) -> Any:
    """The model whose `generate` does the work: under torch.compile's wrapper and under peft's."""
    model = compat.uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class Generate:
    """Stands in for `model.generate`. It is an object, so that a copy or a pickle of the model gets its own."""

    def __init__(self, model: Any, previous: Callable[..., Any] | None) -> None:
        self.__setstate__({"_model": model, "_previous": previous, "_default": None})

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model, "_previous": self._previous, "_default": self._default}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model = state["_model"]
        self._previous = state["_previous"]
        self._default = state["_default"]
        self._resources = Resources()
        self._warned: set[str] = set()
        self._local = threading.local()  # whether this thread is in transformers' own `generate_batch`
        for name in _CONTINUOUS_BATCHING:  # a pickle from an earlier release does not have them
            if hasattr(type(self._model), name):
                vars(self._model).setdefault(name, ContinuousBatching(self, name))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Plain `generate`. Under this name, `inspect.signature` finds it too."""
        return self._previous or self.bound_method("generate")

    def set_default(self, assistant: Any) -> None:
        if assistant is not None and assistant is not False:
            assistant = AssistantConfig.parse(assistant)
            resolve(assistant, False, self._resources.plugins)  # raises now for a wrong name or option
        self._default = assistant

    def remove(self) -> None:
        del self._model.generate
        if self._previous is not None:
            self._model.generate = self._previous
        for name in _CONTINUOUS_BATCHING:
            if isinstance(vars(self._model).get(name), ContinuousBatching):
                delattr(self._model, name)
        self._resources.clear()

    def __call__(self, *args: Any, assistant: Any = None, **kwargs: Any) -> Any:
        plain = self.__wrapped__
        names = _parameter_names(plain)
        named = dict(**dict(zip(names, args, strict=False)), **kwargs)
        given = named.pop("generation_config", None)
        chosen, asked = self._choose(assistant, given)
        if chosen is False:
            return plain(*args, **kwargs)

        config = AssistantConfig.parse(chosen)
        own = {name: named[name] for name in names if name in named and name not in _STANDARD}  # such as Whisper's
        rest = {name: value for name, value in named.items() if name not in own}
        settings, arguments = compat.resolve_generation_config(self._model, given, rest)
        resolve(config, bool(settings.do_sample), self._resources.plugins)
        try:
            traits = ModelTraits(self._model)
            check_supported(traits, plain, settings, arguments | own)
            decoding = Decoding(traits, config, named, settings, self._resources, self._warn_once)
        except UnsupportedError as error:
            self._refuse(error, asked)
            if (ranks := Ranks.of(self._model)) is None:
                return plain(*args, **kwargs)
            ranks.share_generators()
            with ranks.streaming(named | {"generation_config": given}) as keywords:
                return plain(**keywords)

        named.update(compat.stop_strings_as_criterion(settings, named), generation_config=given)
        if settings.use_cache is False:  # as trainers leave it; the output is the same with a cache
            named.pop("use_cache", None)
            named.update(compat.with_cache(given))
        publish(decoding.stats)
        result = decoding.run(plain, named)
        if isinstance(result, ModelOutput):
            if settings.use_cache is False:
                result = type(result)(**{name: value for name, value in result.items() if name != compat.CACHE_KEY})
            result.speculation = decoding.stats  # an attribute, not a field: callers iterate over the fields
        return result

    def _choose(self, assistant: Any, given: Any, otherwise: bool = False) -> tuple[Any, bool]:
        """Return the call's setting, else the default, else generation_config's; and whether it is the call's."""
        toggle, passed = (getattr(config, "assistant", None) for config in (self._model.generation_config, given))
        if assistant is None and passed != toggle:  # a pipeline passes on a mere copy of the toggle
            assistant = passed
        chosen = next((value for value in (assistant, self._default, toggle) if value is not None), otherwise)
        return chosen, assistant is not None

    def bound_method(self, name: str) -> Callable[..., Any]:
        """Return the method of the model's class, past what stands in for it."""
        return getattr(type(self._model), name).__get__(self._model)

    def generate_batch(self, inputs: Any, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With no setting anywhere it takes `auto`, since the method has no other use for an enabled model."""
        from spec_plugins.generate.batch import generate_batch  # transformers' part of it is slow to import

        assistant = kwargs.pop("assistant", None)
        chosen, asked = self._choose(assistant, generation_config, otherwise=True)
        if chosen is not False:
            try:
                config = AssistantConfig.parse(chosen)
                return generate_batch(self._model, config, self._resources, inputs, generation_config, *args, **kwargs)
            except UnsupportedError as error:
                self._refuse(error, asked)
        self._local.is_plain = True
        try:
            return self.bound_method("generate_batch")(inputs, generation_config, *args, **kwargs)
        finally:
            self._local.is_plain = False

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        if self._default is not False and not getattr(self._local, "is_plain", False):
            cause = "Speculative decoding serves generate_batch, but not transformers' continuous batching manager."
            self._warn_once(f"{cause} Decoding plainly.", stacklevel=3)
        return self.bound_method("init_continuous_batching")(*args, **kwargs)

    def _refuse(self, error: UnsupportedError, asked: bool) -> None:
        """A call that asks for an assistant gets an error. One that only inherits a default gets one warning."""
        if asked:
            error.args = (f"{error} To decode plainly, pass assistant=False (--assistant none).",)
            raise error
        self._warn_once(f"{error} Decoding plainly.", stacklevel=3)

    def _warn_once(self, message: str, stacklevel: int = 1) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=stacklevel + 1)


class ContinuousBatching:
    """Stands in for a method of transformers' continuous batching, whose loop never calls `generate`."""

    def __init__(self, hook: Generate, name: str) -> None:
        self._hook = hook
        self._name = name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._hook.bound_method(self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._hook, self._name)(*args, **kwargs)


def _parameter_names(generate: Callable[..., Any]) -> list[str]:
    """Return the parameters that can be given by position, in order."""
    parameters = inspect.signature(generate).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
    return names or list(_STANDARD)[1:-1]
