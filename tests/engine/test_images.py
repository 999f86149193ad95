"""Requests with images, beside others, against plain `generate`."""

import re
from dataclasses import replace

import pytest
import torch
from native_families import build, with_images

from spec_plugins.engine.standalone import standalone_engine

NAMES = ["Qwen3.5 with vision", "Gemma 3 with vision", "LLaVA", "Mistral 3"]
NAMES += ["Qwen2-VL", "Qwen3-VL", "Gemma 4 E2B with vision", "Gemma 4 31B with vision"]
SETTINGS = {"max_new_tokens": 24, "do_sample": False, "pad_token_id": 0}


def case(model, seed, text_seed=0):
    """Return the tokens of a prompt, whose image lies before a long text, and the model's other inputs."""
    inputs = with_images(model, 20, seed=seed)
    ids = with_images(model, 20, seed=text_seed)["prompt"][0].tolist() + list(range(1, 21))
    media = {name: value for name, value in inputs.items() if name not in ("prompt", "attention_mask", "pad_token_id")}
    return ids, {
        name: torch.nn.functional.pad(value, (0, 20)) if "type_ids" in name else value for name, value in media.items()
    }


def plain(model, ids, media):
    prompt = torch.tensor([ids])
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **media, **SETTINGS)[0, len(ids) :].tolist()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_an_image_is_read_in_a_batch_and_after_preemption_and_only_the_same_one_is_shared(name, fused):
    model = build(name)
    for path, weight in model.named_parameters():  # or an image would hardly matter
        if re.search("vis|projector", path) and weight.dim() > 1:
            weight.data.normal_(0, 0.5)
    cases = [case(model, 0), (list(range(1, 30)), {}), case(model, 1), case(model, 2, text_seed=1)]
    expected = [plain(model, *inputs) for inputs in cases]
    assert expected[0] != expected[2]
    assistant = {"drafter": "ngram", "draft_tokens": 3, "engine": {"prefix_cache": True, "fused": fused}}
    with standalone_engine(model, assistant, 4, 128, prefill_chunk=5) as (engine, make_request):

        def run(cases, preempts_first):
            requests = [make_request(ids, **SETTINGS) for ids, _ in cases]
            for request, (_, media) in zip(requests, cases, strict=True):
                request.prompt = (
                    make_request.with_images_encoded(replace(request.prompt, media=media)) if media else request.prompt
                )
                engine.add(request)
            while engine.has_unfinished_requests:
                assert not [request.error for request in engine.step() if request.error]
                if preempts_first and len(requests[0].output_ids) > 4 and not engine.scheduler.num_preemptions:
                    engine.scheduler._preempt(requests[0])
            return requests

        assert [request.output_ids for request in run(cases, preempts_first=True)] == expected
        assert engine.scheduler.num_preemptions == 1
        same, other = run([cases[2], case(model, 3)], preempts_first=False)
    assert (same.output_ids, other.output_ids) == (expected[2], plain(model, *case(model, 3)))
    assert (same.usage.num_cached >= 32, other.usage.num_cached < 17) == (fused, True)
