"""`spec-plugins calibrate`."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spec_plugins.cli import settings
from spec_plugins.config import AssistantConfig
from spec_plugins.runner import cost_files
from spec_plugins.utils.terminal import printable
from spec_plugins.workload import Workload


def run(args: Namespace) -> int:
    """Make one short call, which times every model that it plans for. Returns 1 if a timing could not be stored."""
    _assistant(args, saved=None)  # a wrong flag fails before the model loads
    workload = Workload(args.model, settings.placement(args), True, {"do_sample": False, "max_new_tokens": 2})
    model, tokenizer = workload.load()
    assistant = _assistant(args, saved=getattr(model.generation_config, "assistant", None))
    with cost_files.afresh() as measurements:
        model.generate(**workload.arguments(model, tokenizer, ["a"]), assistant=assistant)
    for measurement in measurements:
        print(printable("\n".join(_report(measurement))))
    return int(any(measurement.path and measurement.failure for measurement in measurements))


def _assistant(args: Namespace, saved: object) -> AssistantConfig:
    config = settings.assistant_config(args, args.assistant, settings.default_assistant(args, saved))
    return replace(config, draft_tokens="auto", engine=replace(config.engine, calibrate=True))


def _report(measurement: cost_files.Measurement) -> list[str]:
    seconds = measurement.stored
    lines = [_model_name(measurement.model)]
    if measurement.failure:
        lines.append(f"  not measured: {measurement.failure}")
    if seconds:
        lines.append(f"  {'stored earlier' if measurement.failure else 'stored'} in {measurement.path}")
        lines.append("  rows" + "".join(f"{rows:8}" for rows in measurement.rows))
        lines.append("  ms  " + "".join(f"{1000 * duration:8.1f}" for duration in seconds))
    return lines


def _model_name(model: Any) -> str:
    bits = getattr(model, "quantized_bits", None)
    precision = f"{bits} bits" if bits else str(model.dtype).removeprefix("torch.")
    return f"{model.name_or_path or type(model).__name__}, {precision}"
