"""Peak memory of one method, in a process of its own, so that no method is charged for another's drafter."""

import gc
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from spec_plugins.bench.methods import Method
from spec_plugins.prompts import Prompt
from spec_plugins.workload import Workload

NEW_TOKENS = 16
_POLL_SECONDS = 0.005


def peak_bytes(workload: Workload, method: Method, prompts: list[Prompt]) -> int:
    """The peak memory after the target has loaded: resident memory, or allocated memory on CUDA."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, workload, method, prompts).result()


def _measure(workload: Workload, method: Method, prompts: list[Prompt]) -> int:
    model, tokenizer = method.adapted(workload).load()
    arguments = workload.batch_arguments(model, tokenizer, prompts)
    arguments["max_new_tokens"] = min(arguments["max_new_tokens"], NEW_TOKENS)
    gc.collect()
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(model.device)
        method.first_run(model, tokenizer, arguments)
        return torch.cuda.max_memory_allocated(model.device)

    process = psutil.Process()
    done = threading.Event()
    peak = 0

    def watch() -> None:
        nonlocal peak
        while not peak or not done.wait(_POLL_SECONDS):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    method.first_run(model, tokenizer, arguments)
    done.set()
    watcher.join()
    return peak
