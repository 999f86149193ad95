import pytest
from chat_templates import TEMPLATES, tokenizer_with
from helpers import tiny
from serving import local_server


@pytest.fixture(scope="session")
def hermes_server(tmp_path_factory):
    tokenizer = tokenizer_with(TEMPLATES["hermes"])
    model = tiny(vocab_size=len(tokenizer), max_position_embeddings=2048)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        with local_server(model, tokenizer, {"drafter": "ngram", "draft_tokens": 4}) as server:
            patch.undo()
            yield server


@pytest.fixture
def server(hermes_server):
    """A server on Hermes's template. Its model says `server.puppet.reply`, or else what its random weights do."""
    hermes_server.puppet.reply = None
    return hermes_server
