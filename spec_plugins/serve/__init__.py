"""`spec-plugins serve`: OpenAI's API, as a client of the engine."""
