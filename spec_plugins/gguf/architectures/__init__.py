"""What each of llama.cpp's architectures is in transformers: its config, and where its weights lie in a file."""

from spec_plugins.gguf.architectures.base import Architecture
from spec_plugins.gguf.architectures.gemma import Gemma2, Gemma3, Gemma4
from spec_plugins.gguf.architectures.gpt import Gpt2, GptNeoX, GptOss
from spec_plugins.gguf.architectures.llama import Granite, Llama, Ministral3, Phi3, SmolLM3
from spec_plugins.gguf.architectures.qwen import Qwen2, Qwen3, Qwen35

# By `general.architecture`. A vision model's file holds its text model alone.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "gpt2": Gpt2,
    "gptneox": GptNeoX,
    "granite": Granite,
    "granitemoe": Granite,
    "llama": Llama,
    "mistral3": Ministral3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2moe": Qwen2,
    "qwen2vl": Qwen2,
    "qwen3": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen3moe": Qwen3,
    "qwen3vl": Qwen3,
    "qwen3vlmoe": Qwen3,
    "smollm3": SmolLM3,
}
