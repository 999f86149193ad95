"""The command line's grammar."""

import argparse
import math
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from spec_plugins.config import MAX_DRAFT_TOKENS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINES = ("assistant_model", "prompt_lookup", "no_drafter", "unquantized")
PAPER_PROMPTS = 8
API_KEY_VARIABLE = "SPEC_PLUGINS_API_KEY"

_ASSISTANT_HELP = "a drafter's name, a draft model's hub id or folder, or the assistant= dict or list as JSON"
_PROMPTS_HELP = "text with a prompt a line, JSON, JSON Lines, CSV or TSV; rows may be OpenAI, ShareGPT or Alpaca"
_RAW_HELP = "continue the prompt as it is, without the chat template"


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="spec-plugins", description="Exact speculative sampling for transformers.")
    root.add_argument("--version", action="version", version=f"%(prog)s {version('spec-plugins')}")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    generate = command("generate", "stream a model's answer to a prompt, or answer a file of prompts in batches")
    add = generate.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", help="the prompt, or - to read it from standard input")
    add("--prompts", metavar="FILE", help=_PROMPTS_HELP)
    add = generate.add_argument
    add("--out", metavar="FILE", help="write the answers to --prompts here, as JSON Lines; a rerun goes on with it")
    add(
        "--batch-size",
        type=_number(int, 1),
        metavar="N",
        help="how many of --prompts are answered at once (default: 16 on a CPU, else 64)",
    )
    generate.add_argument(
        "--assistant",
        help=f"{_ASSISTANT_HELP}, or 'none' for plain decoding (default: the model's saved setting, else "
        f"auto, with {DEFAULT_DRAFT} for the default model)",
    )
    generate.set_defaults(prefix_cache_gb=None)
    _add_conversation(generate)
    _add_shared(generate, max_new_tokens=256)

    chat = command("chat", "hold a conversation with a model in the terminal")
    _add_conversation(chat)
    _add_lasting(chat)
    _add_model(chat)
    _add_speculation(chat)
    _add_sampling(chat, max_new_tokens=1024)
    chat.set_defaults(raw=False)

    serve = command("serve", "serve a model behind OpenAI's and Anthropic's APIs, with continuous batching")
    serve.add_argument("target", nargs="?", metavar="MODEL", help="the same as --model")
    _add_lasting(serve)
    _add_model(serve)
    _add_speculation(serve, with_verifier=False)
    add = serve.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_number(int, 0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--served-model-name",
        action="append",
        metavar="NAME",
        help="what clients call the model; repeat it for several names (default: MODEL)",
    )
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add(
        "--api-key",
        **several,
        metavar="KEY",
        help=f"require one of these keys; each has its own cache (default: ${API_KEY_VARIABLE}, else none)",
    )
    add("--allow-origin", **several, metavar="URL", help="let web pages from these origins call the server, or '*'")
    add("--allow-host", **several, metavar="NAME", help="further names that clients reach it by, with no API key")
    count: dict[str, Any] = {"type": _number(int, 1), "metavar": "N"}
    add("--max-num-seqs", **count, help="choices that run at once (default: 16 on a CPU, else 64)")
    add("--max-queue", **count, default=128, help="further ones that may wait (default: %(default)s)")
    add("--max-model-len", **count, help="tokens of a prompt and its answer (default: the context, up to 32768)")
    add("--prefill-chunk", **count, help="prompt tokens that a step prefills (default: 64 on a CPU, else 2048)")
    add(
        "--kv-cache-gb",
        type=_number(float, 1e-6),
        metavar="N",
        help="the KV cache's size, with the drafts' and the prefix cache (default: half of the free memory)",
    )
    add(
        "--prefix-cache-dir",
        metavar="DIR",
        help="keep the prefix cache in this folder too, so that it outlasts a restart",
    )
    add(
        "--prefix-cache-dir-gb",
        type=_number(float, 1e-6),
        default=10,
        metavar="N",
        help="the most that it takes there (default: %(default)s)",
    )
    add(
        "--cache-scope",
        choices=("client", "key"),
        default="client",
        help="who shares cached prompts: requests with the same API key, and for 'client' also the same user and "
        "prompt_cache_key, which some agents change at each start (default: %(default)s)",
    )

    bench = command("bench", "time plain generate, transformers' own methods and this package, interleaved")
    bench.add_argument(
        "--assistant",
        action="append",
        help=f"{_ASSISTANT_HELP}; repeat it to compare several (default: auto, and for the default model also "
        f"auto with {DEFAULT_DRAFT})",
    )
    bench.add_argument("--prompts", metavar="FILE", help=f"{_PROMPTS_HELP} (default: built in)")
    bench.add_argument(
        "--paper",
        nargs=2,
        metavar=("SUMMARIES", "CODE"),
        help="run the paper's Table 1 and Figure 1 on these two prompt files, with --assistant as the draft model",
    )
    bench.add_argument(
        "--limit",
        type=_number(int, 1),
        metavar="N",
        help=f"take N prompts of each task (default: all, or {PAPER_PROMPTS} with --paper)",
    )
    bench.add_argument("--skip", type=_number(int, 0), default=0, metavar="N", help="skip N prompts of each task")
    bench.add_argument(
        "--batch-size", type=_number(int, 1), default=1, metavar="N", help="decode N prompts at once, in file order"
    )
    bench.add_argument("--repeats", type=_number(int, 1), default=1, metavar="N", help="runs of each prompt")
    bench.add_argument(
        "--baselines",
        nargs="*",
        choices=BASELINES,
        default=BASELINES,
        help="what to time besides plain generate: transformers' two methods, this package's kernels with "
        "no drafter, and with --quantize the float model (default: all)",
    )
    bench.add_argument("--no-memory", action="store_true", help="skip peak memory, which reloads the model")
    add = bench.add_argument_group("results", "The same command goes on with a run that was interrupted.").add_argument
    add("--json", metavar="FILE", help="save every run here, after each prompt (default: bench-ID.json)")
    add("--html", metavar="FILE", help="write the report here (default: beside the JSON)")
    add("--restart", action="store_true", help="measure afresh, and write over what the JSON file holds")
    add("--from", dest="saved", metavar="FILE", help="measure nothing, and report on this JSON file")
    _add_shared(bench, max_new_tokens=128)

    distill = command("distill", "train a drafter for a model on its own answers to your prompts")
    add = distill.add_mutually_exclusive_group(required=True).add_argument
    add("--draft", metavar="NAME", help="train a LoRA adapter for this draft model, a hub id or a folder")
    add("--head", choices=("eagle3",), help="train a head of this kind")
    add = distill.add_argument
    add("--prompts", metavar="FILE", required=True, help=_PROMPTS_HELP)
    add("--out", metavar="FOLDER", required=True, help="a new folder, or that of an interrupted run to go on with it")
    add("--minutes", type=_number(float, 0.01), default=30, metavar="N", help="the time budget (default: %(default)s)")
    add(
        "--draft-tokens",
        type=_number(int, 1, MAX_DRAFT_TOKENS),
        default=4,
        metavar="K",
        help="the length of the drafts that a head trains on, and that are measured (default: %(default)s)",
    )
    add(
        "--batch-size",
        type=_number(int, 1),
        metavar="N",
        help="prompts that the target answers at once (default: 16 on a CPU, else 64)",
    )
    _add_model(distill)("--raw", action="store_true", help=_RAW_HELP)
    _add_sampling(distill, max_new_tokens=128)

    command("list", "show each installed drafter and verifier, with its options and package")

    check = command(
        "check", "run the conformance kit on a drafter or a verifier, or prove a device, with random models"
    )
    check.add_argument("name", nargs="?", help="an installed drafter or verifier")
    check.add_argument("--config", metavar="FILE", help="check what this TOML file names, with its options")
    check.add_argument("--device", help="such as cuda: check exactness on each path there, and time a round")

    calibrate = command(
        "calibrate", "time a model and its drafts on their device again, and show the costs that are stored"
    )
    calibrate.add_argument("--assistant", help=f"{_ASSISTANT_HELP} (default: as for generate)")
    calibrate.add_argument("--config", metavar="FILE", help="a TOML file with the keys of the assistant= dict")
    _add_model(calibrate)
    calibrate.set_defaults(verifier=None, draft_tokens=None)
    return root


def _add_model(command: argparse.ArgumentParser) -> Callable[..., Any]:
    add = command.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, help="the target's hub id, folder or GGUF file (default: %(default)s)")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="default: as saved")
    add("--device", help="such as cpu or cuda:0, or auto to split it (default: cuda if there is one, else cpu)")
    add(
        "--quantize",
        choices=("int8", "int4", "bnb-8bit", "bnb-4bit"),
        help="round the target's weights: with this package's quantizer, which is fast on a CPU, or with bitsandbytes",
    )
    add("--disk-layers", type=_number(int, 0), default=0, metavar="N", help="leave its last N layers on disk")
    return add


def _add_shared(command: argparse.ArgumentParser, max_new_tokens: int) -> None:
    _add_model(command)("--raw", action="store_true", help=_RAW_HELP)
    _add_speculation(command)
    _add_sampling(command, max_new_tokens)


def _add_conversation(command: argparse.ArgumentParser) -> None:
    command.add_argument("--system", metavar="TEXT", help="a system message")
    command.add_argument(
        "--show-drafts", action="store_true", help="mark each token as accepted, recovered, bonus or plain"
    )


def _add_lasting(command: argparse.ArgumentParser) -> None:
    """The flags of a command that answers many prompts."""
    command.add_argument("--assistant", help=f"{_ASSISTANT_HELP}, or 'none' for no drafts (default: as for generate)")
    command.add_argument(
        "--prefix-cache-gb",
        type=_number(float, 0),
        metavar="N",
        help="the prefix cache's size; 0 for none (default: 2, or what two of a server's longest requests take)",
    )


def _add_speculation(command: argparse.ArgumentParser, with_verifier: bool = True) -> None:
    add = command.add_argument_group("speculation").add_argument
    add("--config", metavar="FILE", help="a TOML file with the keys of the assistant= dict; flags win over it")
    if with_verifier:
        add("--verifier", help="a verifier's name (default: rejection with sampling, else greedy)")
    add("--draft-tokens", type=_draft_tokens, metavar="K", help=f"0 to {MAX_DRAFT_TOKENS}, or auto (the default)")
    command.set_defaults(verifier=None)


def _add_sampling(command: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = command.add_argument_group(
        "sampling", "Decoding is greedy unless one of the first five is given."
    ).add_argument
    add("--do-sample", action="store_true", help="sample with the model's own settings")
    add("--temperature", type=_number(float, 0), help="0 means greedy")
    add("--top-k", type=_number(int, 0))
    add("--top-p", type=_number(float, 0, 1))
    add("--min-p", type=_number(float, 0, 1))
    add("--repetition-penalty", type=_number(float, 0.01))
    add("--seed", type=_number(int, 0, 2**63 - 1))
    add("--max-new-tokens", type=_number(int, 1), default=max_new_tokens, metavar="N", help="default: %(default)s")


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def _draft_tokens(text: str) -> int | str:
    """`AssistantConfig` judges the value."""
    try:
        return int(text)
    except ValueError:
        return text
