"""Draft a tree of tokens for each request, and verify it against the target."""
