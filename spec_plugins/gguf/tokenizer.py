"""Build the tokenizer that a GGUF file describes, to give llama.cpp's token ids.

transformers' own conversion falls back to GPT-2's way of splitting text, which gives other ids for SmolLM or Granite.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from spec_plugins.gguf.file import GgufFile

_SPACE = "▁"  # SentencePiece's
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# The patterns by which the models' makers split text into words.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"

# By `tokenizer.ggml.pre`: the patterns, which apply one after another.
_LLAMA3_KINDS = ("llama3", "llama-v3", "llama-bpe", "falcon3")
_TEKKEN_KINDS = ("tekken", "pixtral")
_PATTERNS = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3_KINDS, "dbrx", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    **dict.fromkeys(_TEKKEN_KINDS, (_TEKKEN,)),
    "qwen35": (_QWEN35,),
    "gpt-4o": (_GPT4O,),
}
_TIKTOKEN_KINDS = (*_LLAMA3_KINDS, *_TEKKEN_KINDS)  # they take a known word whole, and start with BOS by default


def build_tokenizer(file: GgufFile) -> Any:
    kind = file.value("tokenizer.ggml.model")
    tokens = file.value("tokenizer.ggml.tokens")
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind not in ("gpt2", "llama", "gemma4"):
        raise file.error(f"its tokenizer is of the kind {kind!r}. Load that from the model's own repository")
    backend = _byte_level(file, vocab) if kind == "gpt2" else _sentencepiece(file, vocab)
    is_phi3 = file.architecture == "phi3" and kind == "llama"  # its tags swallow the white space after them
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=token_type != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, token_type in zip(tokens, file.value("tokenizer.ggml.token_type", ()), strict=False)
            if token_type in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    special = {name: tokens[index] for name, key in _SPECIAL.items() if (index := token_id(file, key)) is not None}
    starts_with_bos = kind != "gpt2" or file.value("tokenizer.ggml.pre") in _TIKTOKEN_KINDS
    adds = {
        "add_bos_token": "bos_token" in special and file.value("tokenizer.ggml.add_bos_token", starts_with_bos),
        "add_eos_token": "eos_token" in special and file.value("tokenizer.ggml.add_eos_token", False),
    }
    backend.post_processor = processors.ByteLevel(trim_offsets=False) if kind == "gpt2" else None
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_templates(file), name_or_path=str(file.path), **special, **adds
    )


def token_id(file: GgufFile, role: str) -> int | None:
    """Some files mark a missing token by an id past the vocabulary."""
    index = file.value(f"tokenizer.ggml.{role}_token_id", None)
    return index if index is not None and 0 <= index < len(file.value("tokenizer.ggml.tokens", ())) else None


def _byte_level(file: GgufFile, vocab: dict[str, int]) -> Any:
    kind = file.value("tokenizer.ggml.pre", None)
    if kind not in _PATTERNS:
        cause = (
            f"splits text in the way {kind!r}, which is not known here" if kind else "does not say how to split text"
        )
        raise file.error(f"its tokenizer {cause}. Load that from the model's own repository")
    backend = Tokenizer(models.BPE(vocab, _listed_merges(file), ignore_merges=kind in _TIKTOKEN_KINDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[kind]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(file: GgufFile, vocab: dict[str, int]) -> Any:
    has_merges = file.value("tokenizer.ggml.model") == "gemma4"
    merges = _listed_merges(file) if has_merges else _implied_merges(vocab, file.value("tokenizer.ggml.scores"))
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    normalizing: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.value("tokenizer.ggml.add_space_prefix", not has_merges):
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _listed_merges(file: GgufFile) -> list[tuple[str, str]]:
    merges = ((merge, merge.find(" ", 1)) for merge in file.value("tokenizer.ggml.merges"))
    return [(merge[:gap], merge[gap + 1 :]) for merge, gap in merges]


def _implied_merges(vocab: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    ranked = sorted(vocab, key=lambda token: -scores[vocab[token]])
    halves = ((token[:cut], token[cut:]) for token in ranked for cut in reversed(range(1, len(token))))
    return [(left, right) for left, right in halves if left in vocab and right in vocab]


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    default = file.value("tokenizer.chat_template", None)
    named = {name: file.value(f"tokenizer.chat_template.{name}") for name in file.value("tokenizer.chat_templates", ())}
    return named | {"default": default} if named and default else default
