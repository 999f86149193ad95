"""Time this package against plain `generate` and llama.cpp: greedy, interleaved, and on the same token ids.

It saves every run in OUT, and `race_report.py` makes the tables and the plot from that. LLAMA is a folder with
build/bin/llama-server, draft.gguf, and target-f16.gguf, target-bf16.gguf and target-q8_0.gguf; granite-f16.gguf and
granite-bf16.gguf; target-q4_k_m.gguf, granite-q4_k_m.gguf and 360m-q8_0.gguf, which both sides load; and what
random_models.py saves. If it also has openvino/target and openvino/draft, openvino-genai joins the 16-bit case.
"""

import argparse
import json
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from llama_cpp_server import Method, server
from race_report import AUTO, LLAMA_PLAIN, NO_DRAFTER, PLAIN, report

import spec_plugins
from spec_plugins import prompts
from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL
from spec_plugins.runner.calibration import cpu_name
from spec_plugins.runner.expert_costs import Mixture


class Case(NamedTuple):
    model: str = DEFAULT_MODEL
    draft: str | None = DEFAULT_DRAFT
    peers: tuple[tuple[str, str], ...] = ()  # llama.cpp's format, and a key of LLAMA_SETTINGS or ""
    quantize: bool = False
    batch_size: int = 1
    gguf: str = "target"  # the start of its files' names in LLAMA
    is_random: bool = False  # then `model` is a folder in LLAMA, from random_models.py, and nothing drafts
    prompt_tokens: int = 0  # if so, each set has one prompt, led by its file's earlier ones up to this length


def on_one_file(gguf: str, fmt: str, draft: str | None, *settings: str, prompt_tokens: int = 0) -> Case:
    peers = tuple(product([fmt], ("", *settings)))
    return Case(f"{gguf}-{fmt}.gguf", draft, peers, gguf=gguf, prompt_tokens=prompt_tokens)


CASES = {
    "1.7B, Q4_K_M": on_one_file(
        "target", "q4_k_m", "draft.gguf", "short lookups", "the draft", "lookups and the draft"
    ),
    "Granite MoE, Q4_K_M": on_one_file("granite", "q4_k_m", None, "lookups", "short lookups"),
    "360M, Q8_0, 6,000 tokens": on_one_file("360m", "q8_0", "draft.gguf", "no flash attention", prompt_tokens=6000),
    "1.7B, 16 bits": Case(peers=tuple(product(("f16", "bf16"), ("", "lookups and the draft")))),
    "1.7B, 8 bits": Case(peers=tuple(product(("q8_0",), ("", "the draft", "lookups and the draft"))), quantize=True),
    "3B, 16 bits, no draft": Case("HuggingFaceTB/SmolLM3-3B", draft=None),
    "1.7B, 16 bits, batch 8": Case(batch_size=8),
    "Granite MoE": Case(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        draft=None,
        peers=(("f16", ""), ("f16", "lookups"), ("f16", "short lookups"), ("bf16", "")),
        gguf="granite",
    ),
    **{
        f"{label}'s shape": Case(name, None, tuple(product(("f16", "bf16"), [""])), gguf=name, is_random=True)
        for label, name in (("Qwen3.5-0.8B", "qwen3.5-0.8b"), ("Gemma 4 E2B", "gemma-4-e2b"))
    },
}
DENSE_CASES = [name for name, case in CASES.items() if case.gguf == "target" and ".gguf" not in case.model]
LLAMA_SETTINGS = {
    "no flash attention": "--flash-attn off",
    "lookups": "--spec-type ngram-simple",
    "short lookups": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4",
    "the draft": "--spec-type draft-simple",
    "lookups and the draft": "--spec-type ngram-simple,draft-simple --spec-draft-n-max 15 --spec-draft-p-min 0.5",
}
WARM_UP = "Count from one to fifty, in words, and then say which of those numbers are prime."


def generate(model: Any, assistant: Any, rows: list[list[int]], length: int) -> tuple[list[list[int]], float]:
    """A stopping criterion notes when the first token comes, which is the end of the prompts' pass."""
    width, times = max(map(len, rows)), [time.perf_counter()]
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = (torch.arange(width, 0, -1) <= torch.tensor(list(map(len, rows)))[:, None]).long()
    criteria = [lambda *_: times.append(time.perf_counter()) or torch.zeros(len(rows), dtype=torch.bool)]
    settings = {"max_new_tokens": length, "do_sample": False, "stopping_criteria": criteria}
    outputs = model.generate(ids, attention_mask=mask, assistant=assistant, **settings)[:, width:].tolist()
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    ended = [row[: 1 + len(list(takewhile(lambda token: token not in stops, row)))] for row in outputs]
    return ended, times[1] - times[0]


def llama_methods(folder: Path, case: Case, stack: ExitStack) -> dict[str, Method]:
    methods = {}
    for fmt, drafter in case.peers:
        command = [str(folder / "build/bin/llama-server"), "-m", str(folder / f"{case.gguf}-{fmt}.gguf")]
        command += LLAMA_SETTINGS[drafter].split() if drafter else []
        command += ["-md", str(folder / "draft.gguf")] if "the draft" in drafter else []
        methods[f"{LLAMA_PLAIN} {fmt.upper()}" + (drafter and f" with {drafter}")] = stack.enter_context(
            server(command, context=2048 + case.prompt_tokens)
        )
    return methods


def timed(method: Method, rows: list[list[int]], length: int) -> dict[str, Any]:
    start = time.perf_counter()
    with spec_plugins.record() as runs:
        outputs, prompt_seconds = method(rows, length)
    found = {"seconds": time.perf_counter() - start, "prompt_seconds": prompt_seconds, "outputs": outputs}
    if runs:
        found |= {"passes": runs[0].target_passes, "drafted": runs[0].drafted, "phases": runs[0].seconds}
    return found | {"prompt_tokens": sum(map(len, rows))}


def run_case(case: Case, texts: dict[str, list[str]], llama: Path, length: int) -> dict[str, Any]:
    is_file = case.model.endswith(".gguf")
    source = llama / case.model if case.is_random or is_file else case.model
    draft = str(llama / case.draft) if is_file and case.draft else case.draft
    tokenizer = spec_plugins.load_tokenizer(source)
    model = spec_plugins.load_model(source)
    model = spec_plugins.enable(spec_plugins.quantize(model) if case.quantize else model)

    def encode(text: str) -> list[int]:
        if case.prompt_tokens:
            text = tokenizer.decode(tokenizer.encode(text)[-case.prompt_tokens :])
        options = {"add_generation_prompt": True, "return_dict": True, "enable_thinking": False}
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)["input_ids"]

    assistants = {PLAIN: False, NO_DRAFTER: {"draft_tokens": 0}, AUTO: {"drafter": "auto", "model": draft}}
    if case.batch_size > 1 or case.prompt_tokens:  # it would take longer than all other methods together
        del assistants[PLAIN]
    if case.is_random:  # random weights repeat themselves, which any lookup would guess
        del assistants[PLAIN], assistants[AUTO]
    runs = []
    with ExitStack() as stack:
        methods: dict[str, Method] = {name: partial(generate, model, each) for name, each in assistants.items()}
        methods |= llama_methods(llama, case, stack)
        if case.peers and case.draft and not (case.quantize or is_file) and (llama / "openvino").is_dir():
            methods["openvino-genai F16 with the draft"] = import_module("openvino_pipeline").pipeline(
                llama / "openvino"
            )
        names = list(methods)
        for name in names:  # long enough for `auto` to build what it will use
            methods[name]([encode(WARM_UP)], length if name == AUTO else 4)
        for prompt_set, chosen in texts.items():
            for index in range(len(chosen) // case.batch_size):
                rows = list(map(encode, chosen[index * case.batch_size :][: case.batch_size]))
                for name in names[index % len(names) :] + names[: index % len(names)]:
                    runs.append({"set": prompt_set, "method": name, **timed(methods[name], rows, length)})
                    print(prompt_set, index, name, f"{runs[-1]['seconds']:.1f} s", flush=True)
    return {"new_tokens": length, "weight_bytes": step_bytes(model), "runs": runs}


def step_bytes(model: Any) -> float:
    """Return the bytes of weights that a step reads."""
    head = model.get_output_embeddings()
    tables = {
        tensor
        for module in model.modules()
        if isinstance(module, torch.nn.Embedding)
        for tensor in (*module.parameters(), *module.buffers())
    }
    unread = sum(table.nbytes for table in tables - {*head.parameters(), *head.buffers()})
    if mixture := Mixture.of(model.config):
        stacks = [buffer for name, buffer in model.named_buffers() if ".stacks." in name]
        stacks += [weight for weight in model.parameters() if weight.dim() == 3]
        unread += (1 - mixture.share_read(1)) * sum(stack.nbytes for stack in stacks)
    return model.get_memory_footprint() - unread


def read_bandwidth() -> float:
    """Return the most bytes a second that one of PyTorch's own operators reads from memory."""
    matrix, best = torch.ones((1 << 15, 1 << 13)), float("inf")
    for read in [matrix.sum, partial(torch.mv, matrix, matrix[0]), partial(matrix.sum, 0)] * 5:
        start = time.perf_counter()
        read()
        best = min(best, time.perf_counter() - start)
    return matrix.nbytes / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("prompts", nargs="+", help="FILE:SKIP:N, for N prompts of each task after the first SKIP")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DENSE_CASES, metavar="CASE")
    args = parser.parse_args()

    machine = {"cpu": cpu_name(), "threads": torch.get_num_threads(), "bytes_a_second": read_bandwidth()}
    results: dict[str, Any] = machine | {"torch": torch.__version__, "transformers": transformers.__version__}
    results["cases"] = {}
    if args.cases != DENSE_CASES and args.out.exists():  # repeat some cases of a saved result
        results = json.loads(args.out.read_text(encoding="utf-8"))
        if (results["cpu"], results["threads"]) != (machine["cpu"], machine["threads"]):
            raise SystemExit(f"{args.out} is from another machine.")
    for name in args.cases:
        case, texts = CASES[name], {}
        for path, skip, count in (each.rsplit(":", 2) for each in args.prompts):
            rows = prompts.read(path)
            chosen = prompts.select(rows, int(skip), int(count))
            if case.batch_size > 1:  # one batch, with a prompt of each task in turn
                turns = (prompts.select(rows, int(skip) + turn, 1) for turn in range(case.batch_size))
                chosen = [each for turn in turns for each in turn][: case.batch_size]
            texts[Path(path).stem] = [prompt.text for prompt in chosen]
            if case.prompt_tokens:
                earlier = [prompt.text for prompt in prompts.select(rows, 0, int(skip))]
                texts[Path(path).stem] = ["\n\n".join([*earlier, chosen[0].text])[-8 * case.prompt_tokens :]]
        results["cases"][name] = run_case(case, texts, args.llama, args.new_tokens)
        args.out.write_text(json.dumps(results) + "\n", encoding="utf-8")
    report(args.out)


if __name__ == "__main__":
    main()
