from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from spec_plugins.utils.detokenizer import Detokenizer


def test_a_character_that_spans_tokens_is_printed_whole():
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = "é a 日本語のテキスト 🙂!"
    pieces = list(map(Detokenizer(PreTrainedTokenizerFast(tokenizer_object=core)), core.encode(text).ids))
    assert list(filter(None, pieces)) == list(text)


def test_a_space_survives_a_tokenizer_that_drops_the_first():
    core = Tokenizer(models.WordLevel({"<s>": 0, "▁a": 1, "b": 2}, "<s>"))
    core.decoder = decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    ids = [1, 2, 1, 1, 2, 0, 1, 1, 1, 1, 0, 0, 1]
    assert "".join(map(Detokenizer(words), ids)) == "ab a ab a a a a a"


def test_a_tokenizer_that_is_written_in_python():
    words, text = ByT5Tokenizer(), "é a 日本!"
    assert list(filter(None, map(Detokenizer(words), words.encode(text)))) == list(text)


def test_bytes_that_are_no_character():
    core = Tokenizer(models.BPE({"a": 0, "<0xC3>": 1, "<0xA9>": 2, "<0xFF>": 3}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    detokenizer = Detokenizer(PreTrainedTokenizerFast(tokenizer_object=core))
    text = "".join(map(detokenizer, [0, 1, 2, 3, 0, 0, 1])) + detokenizer.rest()
    assert text.replace("\ufffd", "") == "aéaa"
    assert text.endswith("a\ufffd")
