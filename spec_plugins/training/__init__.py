"""`spec-plugins distill`: train a drafter on the target's logits over its own answers (arXiv 2310.08461)."""
