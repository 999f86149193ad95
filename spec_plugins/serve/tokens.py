"""/tokenize and /detokenize, in vLLM's form."""

from pydantic import Field

from spec_plugins.serve.completions.request import ChatMessage, ChatRequest, Tool
from spec_plugins.serve.encoding import Encoder
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import MAX_MESSAGES, Items, Json, Strict, TokenId
from spec_plugins.serve.task import Chat, Texts


class TokenizeRequest(Strict):
    model: str | None = None
    return_token_strs: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt; a chat template has its own
    # In the place of a prompt, as in a chat completion.
    messages: Items[ChatMessage] = Field([], max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field([])
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def answer(self, encoder: Encoder) -> Json:
        if [self.prompt is not None, bool(self.messages)].count(True) != 1:
            raise ApiError("Give either prompt or messages.", "prompt")
        if self.prompt is None:
            chat = ChatRequest.model_construct(**dict(self)).task().source
            assert isinstance(chat, Chat)
            ids = encoder.chat(chat).token_ids
        else:
            (ids,) = encoder.texts(Texts(prompts=[self.prompt], add_special_tokens=self.add_special_tokens))
        names = encoder.tokenizer.convert_ids_to_tokens(ids) if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": encoder.max_length, "tokens": ids, "token_strs": names}


class DetokenizeRequest(Strict):
    model: str | None = None
    tokens: Items[TokenId]

    def answer(self, encoder: Encoder) -> Json:
        encoder.check_ids(self.tokens, "tokens")
        return {"prompt": encoder.decoded(self.tokens)}


def tokenizer_info(encoder: Encoder) -> Json:
    """Return what lm-eval asks for before it uses the two routes."""
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    return {name: getattr(encoder.tokenizer, name) for name in names}
