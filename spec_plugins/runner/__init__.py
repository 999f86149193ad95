"""Run a model on a KV cache: `ForwardBatch` in, `ForwardOutput` out."""
