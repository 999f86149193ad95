"""A file that llama.cpp's converter wrote loads as the model that it came from, and keeps the guarantees."""

import copy
import pickle

import gguf
import pytest
import torch
from gguf_files import CHAT, FAMILIES, FOLDER, original, random_blocks, read, weight, write
from helpers import PROMPT, Scripted, batch, branching, fixed, generate, priced, tokens
from spec_drafters.heads import mtp
from spec_drafters.model import ModelDrafter
from transformers import AutoModelForCausalLM

from spec_plugins import ConfigError, UnsupportedError, enable, load_model, quantize
from spec_plugins.hf.gguf_names import parts
from spec_plugins.kernels import native
from spec_plugins.kernels.block_layers import BlockLinear
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS

IDS = torch.randint(1, 40, (1, 20), generator=torch.Generator().manual_seed(0))
QUICK = ("llama", "qwen35moe", "gemma4-e2b", "Q4_K")
needs_kernels = pytest.mark.skipif(not native.cpu(), reason="the kernels do not run on this machine")


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in names]


def unpacked(path, monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="MB as floats: only this package's CPU"):
        patch.setattr(native, "cpu", lambda: None)
        return load_model(path, dtype="float32", **options)


def assert_speculation_moves_no_bit(model):
    plain = generate(enable(model), {"draft_tokens": 0}, output_logits=True)
    assert plain.speculation.paths["target"] == "native", plain.speculation.reasons
    guesses = [token ^ (index % 5 == 0) for index, token in enumerate(plain.sequences[0].tolist())]
    script = Scripted(lambda request: guesses[len(request.tokens) :][: request.max_tokens])
    for drafter in (script, branching(script)):
        ours = generate(model, fixed(drafter), output_logits=True)
        assert ours.speculation.target_passes < 20
        assert torch.equal(torch.cat(ours.logits), torch.cat(plain.logits))
    inputs = batch(PROMPT.shape[1], PROMPT.shape[1])
    inputs["prompt"][1] = PROMPT
    together = generate(model, fixed("ngram"), output_logits=True, **inputs)
    assert torch.equal(torch.stack(together.logits)[:, 1], torch.cat(plain.logits))


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_file_gives_back_the_weights_and_the_logits_of_its_model(name, monkeypatch):
    wanted = original(name)
    model = unpacked(FOLDER / f"{name}.gguf", monkeypatch)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), atol=1e-6, rtol=0)
    positions = torch.arange(20)[None] * (3 if name == "gpt2" else 25)  # far enough for RoPE's scaling to show
    inputs = {"input_ids": IDS, "position_ids": positions, "attention_mask": torch.ones_like(IDS)}
    torch.testing.assert_close(model(**inputs).logits, wanted(**inputs).logits, atol=1e-4, rtol=0)


@needs_kernels
@pytest.mark.parametrize("name", cases(FAMILIES))
@torch.no_grad()
def test_packed_weights_run_natively(name):
    wanted = original(name)
    model = load_model(FOLDER / f"{name}.gguf", dtype=torch.float32)
    assert isinstance(model.get_output_embeddings(), BlockLinear)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), atol=1e-6, rtol=0)
    errors = (model(IDS).logits - wanted(IDS).logits).norm(dim=-1) / wanted(IDS).logits.norm(dim=-1)
    assert errors.median() < 0.05
    assert_speculation_moves_no_bit(load_model(FOLDER / f"{name}.gguf"))


@needs_kernels
@pytest.mark.parametrize("ggml_type", cases(BLOCK_FORMATS))
def test_every_type_keeps_its_bits_with_any_threads(ggml_type, tmp_path, threads):
    metadata, tensors = read(*parts(CHAT))
    metadata |= {"llama.expert_count": 3, "llama.expert_used_count": 2, "llama.feed_forward_length": 256}
    tensors = {name: tensor for name, tensor in tensors.items() if "norm" in name}
    shapes = {"token_embd": (419,), "blk.0.attn_q": (256,), "blk.0.attn_k": (128,), "blk.0.attn_v": (128,)}
    shapes |= {"blk.0.attn_output": (256,)} | {f"blk.0.ffn_{part}_exps": (3, 256) for part in ("gate", "up", "down")}
    for name, shape in shapes.items():
        rows, _ = random_blocks(ggml_type, torch.Size(shape).numel(), 256)
        tensors[f"{name}.weight"] = ggml_type, rows.reshape(*shape, -1)
    tensors["blk.0.ffn_gate_inp.weight"] = "F32", weight("router", (3, 256)).numpy()
    model = load_model(write(tmp_path / "model.gguf", metadata, tensors))
    model.generation_config.eos_token_id = None
    assert_speculation_moves_no_bit(model)
    logits = []
    for count in (1, 3):
        threads(count)
        logits.append(torch.cat(generate(model, fixed("ngram"), output_logits=True).logits))
    assert torch.equal(*logits)


@needs_kernels
def test_a_split_q4_k_m_file_stays_packed_and_has_the_gguf_packages_values():
    _, tensors = read(*parts(CHAT))
    model = load_model(parts(CHAT)[1], dtype="float32")
    assert {"Q4_K", "Q6_K"} <= {layer.ggml_type for layer in model.modules() if isinstance(layer, BlockLinear)}
    assert model.lm_head.codes is model.get_input_embeddings().codes
    assert model.get_memory_footprint() < 1.02 * sum(data.nbytes for _, data in tensors.values())
    for path, name in (("model.embed_tokens", "token_embd"), ("model.layers.0.mlp.up_proj", "blk.0.ffn_up")):
        ggml_type, data = tensors[f"{name}.weight"]
        wanted = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[ggml_type]))
        assert torch.equal(model.get_submodule(path).weight, wanted)
    with pytest.raises(IndexError, match="vocabulary of 419"):  # the last tile has rows past it
        model(torch.tensor([[419]]))


@needs_kernels
def test_another_type_is_unpacked_with_a_notice(tmp_path):
    metadata, tensors = read(*parts(CHAT))
    values = weight("up", (96, 256)).numpy()
    tensors["blk.0.ffn_up.weight"] = "TQ2_0", gguf.quantize(values, gguf.GGMLQuantizationType.TQ2_0)
    with pytest.warns(UserWarning, match=r"The TQ2_0 weights of 'model.gguf' take 0 MB as floats: no kernel"):
        model = load_model(write(tmp_path / "model.gguf", metadata, tensors))
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, torch.from_numpy(values).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_float_file_loads_in_its_own_type_and_is_never_written_to(dtype, tmp_path):
    metadata, tensors = read(FOLDER / "llama-fused.gguf")
    ggml_type = gguf.GGMLQuantizationType[{torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[dtype]]
    for name, (stored_type, data) in tensors.items():
        if stored_type == "Q8_0":
            tensors[name] = (
                ggml_type.name,
                gguf.quantize(gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0), ggml_type),
            )
    path = write(tmp_path / "blob", metadata, tensors)  # Ollama's files have no ending
    before = path.read_bytes()
    model = load_model(path)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model.state_dict(), original("llama-fused").to(dtype).state_dict(), atol=0, rtol=0)
    model.lm_head.weight.data.zero_()
    assert path.read_bytes() == before
    assert quantize(model).quantized_bits == 8


def test_a_file_drafts_for_a_checkpoint(large):
    target = enable(original("llama"))
    ours = generate(target, fixed(priced(ModelDrafter(str(FOLDER / "llama.gguf")), 0.05)))
    assert ours.sequences[0].tolist() == tokens(target)
    assert ours.speculation.target_passes < 12


@needs_kernels
def test_the_mtp_layer_comes_from_the_file():
    original("qwen35")  # skips without the family
    model = enable(load_model(FOLDER / "qwen35.gguf"))
    layer = mtp._load(model, model.device).layers[0]
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}
    for key, tensor in layer.state_dict().items():
        first, rest = key.split(".", 1)
        assert torch.equal(tensor.float(), weight(f"mtp.{names.get(first, 'layers.0')}.{rest}", tensor.shape)), key
    ours = generate(model, fixed("mtp", 2))
    assert ours.speculation.drafted and ours.sequences[0].tolist() == tokens(model, {"draft_tokens": 0})
    with pytest.raises(UnsupportedError, match="no multi-token prediction"):
        generate(enable(load_model(FOLDER / "qwen35moe.gguf")), "mtp")


@needs_kernels
@pytest.mark.parametrize("name", ["llama-fused", "qwen35moe", "gpt2"])
@torch.no_grad()
def test_a_packed_model_is_a_module_like_any_other(name, tmp_path):
    wanted = original(name)
    model = load_model(FOLDER / f"{name}.gguf").float()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(IDS).logits, model(IDS).logits)
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved(IDS).logits, wanted(IDS).logits, atol=1e-4, rtol=0)
    halved = {key: tensor / 2 for key, tensor in saved.state_dict().items()}
    model.load_state_dict(halved)
    torch.testing.assert_close(model.state_dict(), halved, atol=5e-3, rtol=0)
    with pytest.raises(UnsupportedError, match="device_map='meta'"):
        model.to("meta")


def test_the_generation_config_comes_from_the_file(tmp_path):
    metadata, tensors = read(*parts(CHAT))
    assert not load_model(CHAT).generation_config.do_sample
    metadata |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    settings = load_model(write(tmp_path / "model.gguf", metadata, tensors)).generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.5, 20)
    assert settings.eos_token_id == [2, 0]  # <|im_end|>, and <|endoftext|>


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device_map": "auto"}, "one device"), ({"dtype": "int8"}, "float32"), ({"max_memory": {}}, "no option")],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        load_model(CHAT, **options)
