"""The built-in drafters. They are an ordinary plugin, and use only the public names of `spec_plugins`."""

from collections.abc import Callable

from spec_plugins import Drafter, hookimpl

from .auto import AutoDrafter
from .cascade import CascadeDrafter
from .heads import DFlashDrafter, DSparkDrafter, Eagle3Drafter, Gemma4Drafter, MtpDrafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .prediction import PredictionDrafter
from .recycle import RecycleDrafter
from .self_draft import SelfDrafter


@hookimpl
def register_drafters(register: Callable[[str, Callable[..., Drafter]], None]) -> None:
    register("auto", AutoDrafter)
    register("cascade", CascadeDrafter)
    register("dflash", DFlashDrafter)
    register("dspark", DSparkDrafter)
    register("eagle3", Eagle3Drafter)
    register("gemma4", Gemma4Drafter)
    register("model", ModelDrafter)
    register("mtp", MtpDrafter)
    register("ngram", NgramDrafter)
    register("prediction", PredictionDrafter)
    register("recycle", RecycleDrafter)
    register("self", SelfDrafter)
