"""The system may take a thread off its core at any point of a program, and bring it back many operators later."""

import pytest
import torch
from native_families import build

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.graph import ExpertLinear, Graph
from spec_plugins.kernels.products import Weight
from spec_plugins.kernels.program import Program, Replay
from spec_plugins.models.decoder import Decoder

pytestmark = pytest.mark.skipif(not native.cpu(), reason="the kernels do not run on this machine")


def test_a_late_thread_does_none_of_the_work_that_a_later_layer_has_listed(threads):
    threads(1)
    logits = torch.eye(8)[[0, 0, 0, 0]].repeat(1, 4)
    graph = Graph(logits)
    routing = graph.route(graph.columns(graph.hidden, 0, 8), 1)
    rows = graph.dispatch(graph.hidden, routing)
    routes = Program(graph.steps)
    y = graph.expert_linear(rows, ExpertLinear(Weight.of("float32", torch.randn(8 * 48, 32))), routing)
    products = Replay(graph.steps[-2:])
    routes.run()
    products()
    wanted = graph.tensors[y.address].clone()

    logits[:, :8] = torch.eye(8)[:4]  # the next layer has four experts to read, where this one had one
    routes.run()
    products._start()  # with the counters as the first thread has left them
    assert torch.equal(graph.tensors[y.address], wanted)


@torch.no_grad()
def test_more_threads_than_cores_move_no_bit(threads):
    model = build("Granite MoE", num_hidden_layers=12, hidden_size=256, intermediate_size=128, initializer_range=0.05)
    decoder = Decoder(ModelTraits(model))
    embeddings = decoder.embed([1, 2, 3])
    threads(1)
    wanted = decoder.without_cache(embeddings)[0]
    threads(8)
    assert all(torch.equal(decoder.without_cache(embeddings)[0], wanted) for _ in range(100))
