"""openvino-genai with a draft as a method of `race.py`: greedy, on token ids, with no cache between requests."""

import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
import torch
from llama_cpp_server import Method

DRAFT_TOKENS = 5


def pipeline(folder: Path) -> Method:
    """`folder` has `target` and `draft`, from `optimum-cli export openvino`."""
    scheduler, threads = genai.SchedulerConfig(), {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2048
    draft = genai.draft_model(folder / "draft", "CPU", **threads)
    model = genai.LLMPipeline(folder / "target", "CPU", draft_model=draft, scheduler_config=scheduler, **threads)

    def complete(prompts: list[list[int]], length: int) -> tuple[list[list[int]], float]:
        config, times = model.get_generation_config(), [time.perf_counter()]
        config.max_new_tokens, config.num_assistant_tokens, config.do_sample = length, DRAFT_TOKENS, False
        result = model.generate(openvino.Tensor(np.array(prompts)), config, lambda _: times.append(time.perf_counter()))
        return result.tokens, times[1] - times[0]

    return complete
