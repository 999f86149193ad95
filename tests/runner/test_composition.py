"""Every stack of runners gives a `ForwardBatch` the outputs of uncached passes over each token's own path."""

import pytest
import torch
from families import decoder
from helpers import tiny

from spec_plugins import Speculation, quantized_copy
from spec_plugins.config import EngineConfig
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.models.decoder import Decoder
from spec_plugins.runner.eager import EagerRunner
from spec_plugins.runner.interface import ForwardBatch
from spec_plugins.runner.native import NativeRowRunner
from spec_plugins.runner.state import DecoderState
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.runner import StaticRunner
from spec_plugins.runner.static.workspaces import WorkspacePool

BATCHES = [
    ForwardBatch({3: [5, 9, 14, 5, 9, 30, 7, 5, 9], 8: [2, 11]}, num_logits=1),
    ForwardBatch({8: [4, 6, 7]}, layers=(0, 2)),
    ForwardBatch({3: [1], 8: [9, 3]}),
    ForwardBatch({3: [1, 2, 3, 4, 5, 6], 8: [7, 8]}, parents={3: [-1, 0, 0, 2, 1, 3]}, layers=(-1,)),
]


def stacked(model, wrappers):
    traits = ModelTraits(model)
    runner = EagerRunner(traits, DecoderState.empty(traits, [3, 8], {}), "auto")
    if "static" in wrappers:
        context = StaticContext(EngineConfig(static=True), WorkspacePool(), Speculation())
        runner = StaticRunner(runner, traits, context, "draft")
    return NativeRowRunner(runner, Decoder(traits), pytest.fail) if "native" in wrappers else runner


@pytest.mark.parametrize(
    ("family", "wrappers"),
    [("gemma3", ()), ("gemma3", ("static",)), ("gemma3", ("native",)), ("quantized", ("static", "native"))],
    ids=str,
)
@torch.no_grad()
def test_a_stack(family, wrappers):
    if "native" in wrappers and native.cpu() is None:
        pytest.skip("the native kernel does not run on this machine")
    wide = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
    model = quantized_copy(tiny(**wide), 8, "native") if family == "quantized" else decoder(family)
    runner, texts = stacked(model, wrappers), {3: [], 8: []}
    for batch in BATCHES:
        output = runner.forward(batch)
        assert output.spans.keys() == batch.tokens.keys()
        for slot, tokens in batch.tokens.items():
            indices, span = range(batch.first_output(slot), len(tokens)), output.spans[slot]
            for index, position in zip(indices, range(span.start, span.stop), strict=True):
                path = [
                    token for token, seen in zip(tokens, batch.ancestors(slot, len(tokens))[index], strict=True) if seen
                ]
                expected = model(torch.tensor([texts[slot] + path]), output_hidden_states=True)
                ours = [output.logits[position], *(output.hidden_states[layer][position] for layer in batch.layers)]
                wanted = [expected.logits, *(expected.hidden_states[layer] for layer in batch.layers)]
                torch.testing.assert_close(ours, [each[0, -1] for each in wanted], atol=2e-3, rtol=1e-3)
            texts[slot] += tokens
    assert runner.state.cache.lengths == {slot: len(text) for slot, text in texts.items()}
