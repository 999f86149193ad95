"""Run a model over rows of tokens that grow and are cut back. Nothing outside this package knows about caches."""
