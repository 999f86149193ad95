"""Tiny random models, and drafters whose behaviour a test dictates."""

from dataclasses import dataclass

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from spec_plugins import Draft, Drafter, DraftState, Verifier
from spec_plugins.hf.compat import CACHE_KEY, holds_keys

VOCAB = 48
PROMPT = torch.tensor([[5, 9, 14, 5, 9, 30, 7, 5, 9]])


def tiny(seed=0, family="llama", **settings):
    """Its weights are large, so that its output is varied and far from ties. It has no EOS."""
    defaults = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.3,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | settings)).eval()


@dataclass(frozen=True)
class Placement:
    """Where a test's models and inputs lie."""

    device: str = "cpu"
    draft_device: str | None = None
    second_device: str | None = None  # for the target's last layer

    @property
    def is_split(self):
        return self.second_device is not None

    def target(self, model):
        if not self.is_split:
            return model.to(self.device)
        from accelerate import dispatch_model

        stack = [name for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)]
        stack = [name for name in stack if not any(name.startswith(f"{other}.") for other in stack)][-1]
        layers = [f"{stack}.{index}" for index in range(len(model.get_submodule(stack)))]
        tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
        others = [name.rpartition(".")[0] or name for name, _ in tensors if not name.startswith(f"{stack}.")]
        return dispatch_model(model, dict.fromkeys([*others, *layers], self.device) | {layers[-1]: self.second_device})

    def draft(self, model):
        return model.to(self.draft_device or self.device)

    def inputs(self, inputs):
        return {name: each.to(self.device) if torch.is_tensor(each) else each for name, each in inputs.items()}


def tokenizer(letters="abcdefghijklmnopqrstuvwxyz0123456789 .,:éñ\n\x1b!?-"):
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(["<unk>", *letters])}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


def save_with_tokenizer(model, path):
    model.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


def generate(model, assistant, prompt=PROMPT, **settings):
    settings = {"max_new_tokens": 24, **settings}
    prompt = prompt.to(model.device) if prompt is PROMPT and model.device.type != "meta" else prompt
    if "attention_mask" not in settings:
        settings["attention_mask"] = torch.ones_like(prompt)
    return model.generate(prompt, assistant=assistant, return_dict_in_generate=True, **settings)


def tokens(model, assistant=False, **settings):
    return generate(model, assistant, **settings).sequences[0].tolist()


class Scripted(Drafter, DraftState):
    """Proposes whatever `function(request)` returns."""

    def __init__(self, function, **declared):
        self.function, self.heard = function, []
        vars(self).update(declared)

    def start(self, call):
        return self

    def propose(self, request):
        return self.function(request)

    def observe(self, feedback):
        self.heard.append((list(feedback.tokens), feedback.drafted, feedback.accepted))


def oracle(reference, wrong=lambda index: False):
    """Proposes the tokens of `reference`, but a wrong one at each index that `wrong` picks."""
    script = [(token + wrong(index)) % VOCAB for index, token in enumerate(reference)]
    return Scripted(lambda request: script[len(request.tokens) :][: request.max_tokens])


def branching(chains):
    """Makes a tree of what the drafter `chains` proposes: each token comes after a wrong sibling that has a child."""

    class Branching(Drafter):
        def start(self, call):
            inner = chains.start(call)

            def propose(request):
                tokens, parents, parent = [], [], -1
                for token in inner.propose(request):
                    parents += [parent, len(tokens), parent]
                    tokens += [(token + 1) % VOCAB, token, token]
                    parent = len(tokens) - 1
                return Draft(tokens, [0.45] * len(tokens), parents)

            return Scripted(propose, supports_trees=True)

    return Branching()


def priced(drafter, cost, **more):
    """At its true cost, a draft as large as its target would never be asked."""

    class Priced(Drafter):
        def start(self, call):
            state = drafter.start(call)
            vars(state).update(cost=cost, guess_cost=cost / 20, start_cost=0, **more)
            return state

    return Priced()


def batch(*lengths, seed=0):
    """Left-padded prompts, as keywords of `generate`."""
    ids = torch.randint(1, VOCAB, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"prompt": ids * mask, "attention_mask": mask, "pad_token_id": 0}


def batch_oracle(plain, start, wrong=lambda row, index: (index + 2 * row) % (row + 3) == 0):
    """Proposes each row's new tokens in `plain`, which begin at column `start`, but a wrong one where `wrong` says."""
    scripts = [
        [(token + wrong(row, index)) % VOCAB for index, token in enumerate(new)]
        for row, new in enumerate(plain.sequences[:, start:].tolist())
    ]

    class Oracle(Drafter):
        def start(self, call):
            first = []  # the first request comes after one new token

            def propose(request):
                first.append(len(request.tokens) - 1)
                return scripts[request.row][len(request.tokens) - first[0] :][: request.max_tokens]

            return Scripted(propose)

    return Oracle()


def assert_close(ours, plain, **tolerances):
    """They must lie on the same devices, and are compared on the host."""
    devices = [tree_map_only(torch.Tensor, lambda tensor: str(tensor.device), each) for each in (ours, plain)]
    assert devices[0] == devices[1]
    torch.testing.assert_close(*tree_map_only(torch.Tensor, torch.Tensor.cpu, (ours, plain)), **tolerances)


def assert_same(ours, plain, mask=None):
    """The sequences, and whatever else the two outputs hold: scores, logits, hidden states and the cache.

    The padding in `mask` is left out. There eager attention averages all of a pass's values, and sdpa gives zeros.
    """
    for out in (ours, plain) if mask is not None else ():
        length = out[CACHE_KEY].get_seq_length()
        padding = torch.nn.functional.pad(mask == 0, (0, length - mask.shape[1]))[..., None]
        for states in out.hidden_states[0] if out.hidden_states else ():
            states.masked_fill_(padding[:, : mask.shape[1]].to(states.device), 0)
        for layer in filter(holds_keys, out[CACHE_KEY].layers):
            held = min(length, layer.keys.shape[-2])
            for each in (layer.keys, layer.values):
                each[..., :held, :].masked_fill_(padding[:, None, -held:].to(each.device), 0)
    assert ours.sequences.tolist() == plain.sequences.tolist()
    assert (type(ours), ours.keys()) == (type(plain), plain.keys())
    for name in {"scores", "logits"} & plain.keys():
        assert_close(torch.stack(ours[name]), torch.stack(plain[name]), atol=5e-3, rtol=0)
    for name in {"hidden_states", "decoder_hidden_states", "encoder_hidden_states"} & plain.keys():
        assert_close(ours[name], plain[name], atol=5e-3, rtol=1e-2)
    caches = [getattr(out[CACHE_KEY], "self_attention_cache", out[CACHE_KEY]) for out in (ours, plain)]
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    for got, wanted in zip(*(cache.layers for cache in caches), strict=True):
        assert type(got) is type(wanted)
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            assert_close(getattr(got, name, None), getattr(wanted, name, None), atol=5e-3, rtol=1e-3)


def fixed(drafter, draft_tokens=4, **keys):
    return {"drafter": drafter, "draft_tokens": draft_tokens, **keys}


class NoResidual(Verifier):
    """The classic mistake: after a refusal it draws from q, and not from max(0, q - p)."""

    def choose(self, position):
        token = position.draft_token
        if token is not None and torch.rand(()) * position.draft_probs[token] < position.target_probs[token]:
            return token
        return int(torch.multinomial(position.target_probs, 1))


def passes(model, **options):
    inputs = options.pop("inputs", {})
    out = generate(model, fixed("ngram", 8, **options), **inputs)
    assert out.sequences.tolist() == generate(model, False, **inputs).sequences.tolist()
    return out.speculation.target_passes


class Counting:
    """A processor whose effect depends on how often it was called."""

    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return scores.index_fill(1, torch.tensor([self.calls % VOCAB], device=scores.device), -torch.inf)
