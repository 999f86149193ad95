"""Turn a request's logits into the scores that it samples from."""
