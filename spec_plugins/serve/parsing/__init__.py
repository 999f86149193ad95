"""Split a model's output into reasoning, content and tool calls as it streams, in the syntax of its chat template."""
