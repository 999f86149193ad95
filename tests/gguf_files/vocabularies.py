"""A small vocabulary of each kind. vocabularies.json has the merges, and llama.cpp's token ids for `TEXTS`."""

from gguf import TokenType

SENTENCEPIECE = ("llama", "llama-without-prefix", "gemma4")
KINDS = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", *SENTENCEPIECE)
TEXTS = [
    "It's 12345 o'clock, and THEY'RE here: we'll see 2024 and 1234567.",
    "def f(x):\n    return x/2 + y.z  # OK\n\n\n\tpath = a/b//\n/c",
    "  camelCase HTTPServer snake_case,  two   three    ",
    "naïve café, नमस्ते दुनिया, 日本語 🙂🙂",
    "<|im_start|>user\nHi <think> there<|im_end|>\n<|im_start|>assistant\n",
]
_TAGS = dict.fromkeys(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"], TokenType.CONTROL)
_TAGS["<think>"] = TokenType.USER_DEFINED


def metadata_of(kind, learned):
    tokens, merges = learned["pieces" if kind in SENTENCEPIECE else "bytes"].values()
    types = _TAGS | {token: TokenType.NORMAL for token in tokens if "🙂" not in token}
    if kind in SENTENCEPIECE:
        types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    settings = {"tokens": list(types), "token_type": list(map(int, types.values()))}
    settings |= {"bos_token_id": 3, "eos_token_id": 2}
    merges = [merge for merge in merges if "🙂" not in merge]
    if kind == "gemma4":
        settings |= {"model": kind, "merges": merges, "add_bos_token": True}
    elif kind in SENTENCEPIECE:
        scores = [-float(index) for index in range(len(types))]
        settings |= {"model": "llama", "scores": scores, "add_space_prefix": kind == "llama"}
    else:
        settings |= {"model": "gpt2", "pre": kind, "merges": merges}
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
