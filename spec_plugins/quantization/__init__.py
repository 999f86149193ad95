"""Quantize a model, and run the layers of other quantizers exactly."""
