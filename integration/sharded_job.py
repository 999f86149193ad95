"""What each rank does in test_sharded.py: `sharded_job.py FOLDER CASE`. It writes what it saw to FOLDER/RANK.json."""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import heads
import torch
import torch.distributed as dist
from helpers import Scripted, assert_same, batch, batch_oracle, branching, fixed, generate, tiny
from transformers import AutoModelForCausalLM, TextStreamer
from transformers.distributed import DistributedConfig

from spec_plugins import enable, stateless
from spec_plugins.target.row_batch import RowBatch

folder, case, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
model = enable(AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2)))
draft, seen = tiny(seed=1), {}


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def error_of(assistant, **settings):
    try:
        generate(model, assistant, **settings)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def compose(whole):
    """Trees, static shapes, hidden states and rows that leave, all through the driver's one broadcast."""
    inputs = batch(9, 4, 6) | {"output_hidden_states": True}
    plain = generate(model, False, **inputs)
    drafter = branching(batch_oracle(plain, 9))
    for keys, paths in [
        ({}, {"target": "eager", "shape": "tree"}),
        ({"engine": {"static": True}}, {"target": "static", "verify": "device"}),
        ({"engine": {"static": True}, "verifier": "coupled"}, {"target": "static", "shape": "tree"}),
    ]:
        ours = generate(model, fixed(drafter, 7, **keys), **inputs)
        assert_same(ours, plain)
        assert paths.items() <= ours.speculation.paths.items()
    assert_same(generate(model, fixed("model", model=draft, engine={"static": True}), **inputs), plain)
    ids = inputs["prompt"]
    settings = {"attention_mask": inputs["attention_mask"], "pad_token_id": 0, "max_new_tokens": 24}
    settings["eos_token_id"] = int(plain.sequences[0, 12])
    with patch.object(RowBatch, "free", autospec=True, side_effect=RowBatch.free) as free:
        rows = model.generate(ids, assistant=fixed(drafter, 7), **settings).tolist()
    assert rows == whole.generate(ids, **settings).tolist()
    assert free.called


def drafts_as_for(whole, sharded_model, assistant):
    with heads.recorded_draws() as sharded:
        assert_same(generate(sharded_model, assistant), generate(sharded_model, False))
    with heads.recorded_draws() as unsharded:
        generate(whole, assistant)
    assert len(sharded) == (0 if rank else len(unsharded))
    for ours, expected in zip(sharded, unsharded, strict=False):
        torch.testing.assert_close(ours.logits, expected.logits, atol=1e-3, rtol=0)


def with_heads(whole):
    """One has no embeddings or output layer, and one needs the target's keys. The target has them in shards."""
    config, tensors = heads.dflash()
    config |= {"target_layer_ids": [0, 1], "num_target_layers": 2}
    drafts_as_for(whole, model, fixed("model", model=heads.save(folder / f"head-{rank}", config, tensors)))
    gemma, assistant = heads.gemma4()
    gemma.save_pretrained(folder / "gemma")  # rank 0 alone writes
    dist.barrier()
    sharded = AutoModelForCausalLM.from_pretrained(folder / "gemma", distributed_config=DistributedConfig(tp_size=2))
    drafts_as_for(enable(gemma), enable(sharded), fixed("model", model=assistant))


def agree():
    whole = enable(tiny())
    for inputs in (batch(9), batch(9, 4) | {"eos_token_id": [5, 6, 7]}):
        for assistant in ("ngram", fixed("model", model=draft), fixed("model", model=str(folder))):
            ours = generate(model, assistant, **inputs, output_scores=True)
            unsharded = generate(whole, False, **inputs, output_scores=True)
            assert ours.sequences.tolist() == unsharded.sequences.tolist()
            assert_same(ours, generate(model, False, **inputs, output_scores=True))
    compose(whole)
    with_heads(whole)
    torch.manual_seed(rank)
    seen["streamed"] = Streamer()
    with patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as broadcast:
        sampled = generate(model, fixed("model", model=tiny()), do_sample=True, streamer=seen["streamed"])
    seen["sampled"], seen["passes"] = sampled.sequences[0].tolist(), sampled.speculation.target_passes
    with patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as shorter:
        generate(model, fixed("model", model=tiny()), do_sample=True, max_new_tokens=1)
    seen["broadcasts"] = broadcast.call_count - shorter.call_count
    seen["plain"] = generate(model, False, do_sample=True).sequences.tolist()
    torch.manual_seed(rank)
    seen["fallback"] = generate(enable(model, "self"), None, do_sample=True).sequences.tolist()
    seen["early"] = (
        error_of("ngram", streamer=TextStreamer(None), **batch(9, 4)) if rank == 0 else error_of("ngram", **batch(9, 4))
    )
    seen["common"] = error_of("ngram", unheard_of=1)
    with patch.object(time, "time", side_effect=range(0, 10**9, 1 + 100 * rank)):  # rank 1's clock races
        seen["timed"] = generate(model, "ngram", max_time=10.0).sequences[0].tolist()
    seen["raised"] = error_of(Scripted(lambda request: 1 / 0))
    seen["refused"] = [error_of("self"), error_of(model), error_of("ngram", guidance_scale=2.0), error_of("./missing")]
    seen["afterwards"] = generate(model, "ngram").sequences[0].tolist()


def die(victim):
    passes = []
    model.register_forward_pre_hook(
        stateless(lambda *_: passes.append(1) or (os._exit(9) if rank == victim and len(passes) == 3 else None))
    )
    seen["raised"] = error_of("ngram")


agree() if case == "agree" else die(int(case))
(folder / f"{rank}.json").write_text(json.dumps(seen))
os._exit(0)  # with a peer gone, there is no group to destroy
