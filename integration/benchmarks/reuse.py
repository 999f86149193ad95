"""Time a predicted output against no drafts, and a chat's fifth turn with the prefix cache against none."""

import argparse
import time
from typing import Any

import torch

import spec_plugins
from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL
from spec_plugins.loading import load_tokenizer

SHAPES = "square cube disc ball ring cone box tube wedge dome arch kite star oval fan bar cup net rod pin"
EDITS = "rename `ring_size` to `ring_area`, change the factor in `tube_size` to 99, and remove the function `oval_size`"


def source_file() -> str:
    """Return 100 lines of Python."""
    return "".join(
        f'def {name}_size(width, height):\n    """Return the size of a {name}."""\n'
        f"    factor = {7 * index + 3}\n    return factor * width {'+-*/'[index % 4]} height\n\n"
        for index, name in enumerate(SHAPES.split())
    )


def encoded(tokenizer: Any, messages: list[dict[str, str]]) -> Any:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def prediction(model: Any, tokenizer: Any) -> None:
    """A model so small may copy the file and forget the edits, so a processor holds it to the edited one."""
    old = source_file()
    new = old.replace("ring_size", "ring_area").replace("factor = 52", "factor = 99")
    new = new[: new.index("def oval_size")] + new[new.index("def fan_size") :]
    inputs = encoded(tokenizer, [{"role": "user", "content": f"{old}\nWrite this file again, and {EDITS}."}])
    wanted, start = tokenizer.encode(f"```python\n{new}```"), inputs["input_ids"].shape[1]
    settings = {"max_new_tokens": len(wanted), "prefix_allowed_tokens_fn": lambda _, ids: [wanted[len(ids) - start]]}
    for name, assistant in (("prediction", {"prediction": old}), ("auto", {}), ("no drafts", {"draft_tokens": 0})):
        assistant |= {"engine": {"prefix_cache": True}} | ({} if "draft_tokens" in assistant else {"copy": False})
        stats = model.generate(**inputs, **settings, assistant=assistant, return_dict_in_generate=True).speculation
        seconds = sum(stats.seconds[phase] for phase in ("draft", "score", "verify"))
        print(f"{name}: {stats.new_tokens / seconds:.1f} tokens/s, {stats.new_tokens} in {stats.target_passes} passes")


def prefix_cache(model: Any, tokenizer: Any) -> None:
    """The four earlier turns bring the text to 2,000 tokens, and the fifth is a short question."""
    messages, assistant = [], {"drafter": "auto", "model": DEFAULT_DRAFT}
    for turn in range(5):
        text = source_file().replace("size", f"size{turn}")[:1450] if turn < 4 else ""
        messages.append({"role": "user", "content": f"{text}\nWhat is the factor of the cube in part {turn % 4 + 1}?"})
        inputs = encoded(tokenizer, messages)
        for is_cached in (True, False)[: 1 + (turn == 4)]:
            times = [time.perf_counter()]
            criteria = [lambda *_, times=times: times.append(time.perf_counter()) or torch.zeros(1, dtype=torch.bool)]
            setting = assistant | {"engine": {"prefix_cache": is_cached}}
            output = model.generate(**inputs, assistant=setting, max_new_tokens=24, stopping_criteria=criteria)
            length, first, rest = inputs["input_ids"].shape[1], times[1] - times[0], times[-1] - times[1]
            print(
                f"turn {turn + 1}, {length} tokens, cache {is_cached}: first token {first:.2f} s, the rest {rest:.2f} s"
            )
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(output[0, length:], skip_special_tokens=True)}
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("prediction", "prefix_cache"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()
    case = {"prediction": prediction, "prefix_cache": prefix_cache}[args.case]
    case(spec_plugins.enable(spec_plugins.load_model(args.model)), load_tokenizer(args.model))
