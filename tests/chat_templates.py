"""Small chat templates, each with one family's markup and its quirks, and a server's pipeline on a scripted model."""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

from helpers import tiny
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.serve.app import PROTOCOLS
from spec_plugins.serve.encoding import Encoder
from spec_plugins.serve.fields import parse
from spec_plugins.serve.preparation import Preparer
from spec_plugins.serve.usage import Usage

TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
THINK = "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
PYTHON_VALUE = "{{ v | tojson if v is mapping or (v is iterable and v is not string) else v }}"
JSON_VALUE = "{{ v if v is string else v | tojson }}"


def template(call, reasoning="", section=("", "", ""), prompt="", tools=TOOLS, check="", content="{{ m.content }}"):
    """`call` writes the function `f` of the call `c`. `section` comes before, between and after a turn's calls."""
    before, between, after = (f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" for text in section)
    return (
        f"{tools}{{% for m in messages %}}{check}<|{{{{ m.role }}}}|>{{{{ m.tool_call_id }}}}{reasoning}{content}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}"
        f"{{% if loop.first %}}{before}{{% else %}}{between}"
        f"{{% endif %}}{call}{{% if loop.last %}}{after}{{% endif %}}{{% endfor %}}<|eos|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )


def each_argument(text):
    return f"{{% for k, v in f.arguments | items %}}{text}{{% endfor %}}"


def refuses(condition):
    return f"{{{{ raise_exception('not so') if {condition} }}}}"


XML_CALL = "<tool_call>\n<function={{ f.name }}>\n"
XML_CALL += each_argument(f"<parameter={{{{ k }}}}>\n{PYTHON_VALUE}\n</parameter>\n") + "</function>\n</tool_call>"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ "," if not loop.last }}{% endfor %}{{ "}" }}'
    '{% elif v is iterable %}[{% for item in v %}{{ value(item) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% elif v is none %}None{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
DEEPSEEK_SECTION = "<\uff5ctool▁calls▁begin\uff5c>", "", "<\uff5ctool▁calls▁end\uff5c>"
DEEPSEEK_CALL = "<\uff5ctool▁call▁begin\uff5c>{}<\uff5ctool▁call▁end\uff5c>"
SEPARATOR, DSML = "<\uff5ctool▁sep\uff5c>", "\uff5cDSML\uff5c"
NO_CONTENT_WITH_CALLS = "{{ m.content if not m.tool_calls }}"
ONE_SYSTEM = refuses("m.role == 'system' and not loop.first")

TEMPLATES = {
    "hermes": template(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        THINK,
        ("\n", "\n", ""),
        prompt="{{ '<think></think>' if enable_thinking is false }}",
    ),
    "xml": template(XML_CALL, section=("\n\n", "\n", "")),
    "xml_thinking": template(XML_CALL, THINK, ("\n\n", "\n", "\n"), prompt="<think>\n", check=ONE_SYSTEM),
    "glm": template(
        "<tool_call>{{ f.name }}\n"
        + each_argument(f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{JSON_VALUE}</arg_value>\n")
        + "</tool_call>",
        "{% if m.role == 'assistant' %}{{ '\\n' }}<think>{{ m.reasoning_content }}</think>\n{% endif %}",
        ("\n", "\n", ""),
    ),
    "llama": template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        check=refuses("m.tool_calls is defined and m.tool_calls | length != 1"),
        content=NO_CONTENT_WITH_CALLS,
    ),
    "mistral": template(
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}'
        + refuses("c.id | length != 9"),
        section=("[TOOL_CALLS][", ", ", "]"),
        check=refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
        content="{{ m.content if m.role != 'system' or loop.revindex == 2 }}",
    ),
    "mistral_named": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}",
    ),
    "gemma": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
        tools=GEMMA_VALUE + TOOLS,
    ),
    "harmony": (
        "Effort: {{ reasoning_effort }}{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% endfor %}{% for m in messages %}{% if m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary <|constrain|>json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
        "<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "deepseek_r1": template(
        DEEPSEEK_CALL.format(f"function{SEPARATOR}{{{{ f.name + '\\n```json\\n' + f.arguments }}}}\n```")
        + refuses("m.content is not none"),
        section=DEEPSEEK_SECTION,
        tools="",
        content="{{ (m.content or '').split('</think>')[-1] }}",
    ),
    "deepseek_v3": template(
        DEEPSEEK_CALL.format(f"{{{{ f.name + '{SEPARATOR}' + f.arguments }}}}"), THINK, DEEPSEEK_SECTION, tools=""
    ),
    "deepseek_dsml": template(
        f'<{DSML}invoke name="{{{{ f.name }}}}">\n'
        + each_argument(
            f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{JSON_VALUE}'
            f"</{DSML}parameter>\n"
        )
        + f"</{DSML}invoke>\n",
        THINK,
        (f"\n\n<{DSML}function_calls>\n", "", f"</{DSML}function_calls>"),
    ),
    "invented": template(
        "<act>{{ f.name }};" + each_argument(f"<k>{{{{ k }}}}<v>{JSON_VALUE}</v>") + "</act>",
        "{% if m.thinking %}<hm>{{ m.thinking }}</hm>{% endif %}",
    ),
}
# A folder of *.jinja files, such as models' own, adds them to the round trip.
FOLDER = os.environ.get("SPEC_PLUGINS_TEMPLATES")
PUBLISHED = {path.stem: path.read_text("utf-8") for path in Path(FOLDER).glob("*.jinja")} if FOLDER else {}

SPECIAL = r"<\|[^<>\s{]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?s>"
ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<\uff5c[^<>\s]+\uff5c>"
ROLES = "<|eos|><|user|><|assistant|><|system|><|tool|>"


def tokenizer_with(chat_template):
    """A token for each byte and for each tag. As in the real ones, only some of the tags are special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted(set(re.findall(SPECIAL, ROLES + chat_template))))
    core.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(re.findall(ADDED, chat_template)))])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>", chat_template=chat_template)


def tool(name, **properties):
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


class Script:
    """Prefers the tokens of `ids` in order, and then the end. Where a grammar refuses one, it goes on with the next."""

    def __init__(self, ids, end):
        self.ids, self.end = iter(ids), end

    def __call__(self, _, scores):
        scores = scores.clone()
        scores[0, next(self.ids, self.end)] += 1000
        return scores


class Pipeline:
    """All of the server but HTTP."""

    def __init__(self, model, tokenizer, engine, make_request, max_length):
        self.tokenizer, self.engine, self.script, self.prompts = tokenizer, engine, [], []

        def scripted(ids, seed, logits_processor, **settings):
            self.prompts.append(ids)
            script = Script(self.script, tokenizer.eos_token_id)
            return make_request(ids, seed, logits_processor=[script, *logits_processor], **settings)

        vars(scripted).update(vars(make_request))
        self.preparer = Preparer(model.generation_config, Encoder(tokenizer, len(tokenizer), max_length), scripted)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.prompts[-1])

    def ask(self, reply="", scope="someone", **fields):
        """Return the whole reply's first choice. `self.chunks` has the stream's, and `self.usage` the usage."""
        self.script = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        is_chat = "prompt" not in fields
        fields = {"model": "m", "temperature": 0, "max_tokens": 400} | fields
        fields = {"messages": [{"role": "user", "content": "Go on."}]} | fields if is_chat else fields
        kind, form = PROTOCOLS["/v1/chat/completions" if is_chat else "/v1/completions"]
        body = parse(kind, json.dumps(fields))
        task = body.task()
        job = self.preparer.job(task, self.preparer.schemas(task), scope)
        choices, deltas = self.preparer.choices(job, 0), []
        for choice in choices:
            choice.send = deltas.append
            self.engine.add(choice.request)
        while self.engine.has_unfinished_requests:
            assert not [request.error for request in self.engine.step() if request.error]
        stream = form(body, job, "m", self.tokenizer)
        whole = form(body, job, "m", self.tokenizer).whole(deltas, sum((choice.usage() for choice in choices), Usage()))
        events = [event.removeprefix("data: ") for delta in deltas for event in stream.add(delta)]
        self.chunks, self.usage = [json.loads(event)["choices"][0] for event in events], whole["usage"]
        return whole["choices"][0]


@contextmanager
def pipeline(name, assistant=None, max_length=2048):
    tokenizer = tokenizer_with(TEMPLATES[name]) if isinstance(name, str) else name
    model = tiny(vocab_size=len(tokenizer), max_position_embeddings=max_length)
    with standalone_engine(model, assistant or {"draft_tokens": 0}, 2) as (engine, make_request):
        yield Pipeline(model, tokenizer, engine, make_request, max_length)
