"""`spec-plugins serve`: OpenAI's and Anthropic's APIs, as clients of the engine."""
