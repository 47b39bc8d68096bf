"""The pocket model under a template of each family, and a way to put words in its mouth."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from cogmill import Params
from cogmill.grammar import grammars
from cogmill.text.tokenizers.base import any_of, split
from support import respelt
from support.constrained import compiler_for

_TURNS = (
    "{% if tools %}<|im_start|>system\nFunctions:\nTOOLS<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% elif m.role == 'assistant' %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}CALL{% endfor %}"
    "{% else %}{{ m.content | trim }}{{ note }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'
_MISTRAL = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}"
    "{% endif %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}{{ eos_token }}"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
_EACH = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}ID[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}"
)
_HERMES = _TURNS.replace("TOOLS", "{{ tools | tojson }}").replace("CALL", f"<tool_call>\n{_JSON_CALL}}}\n</tool_call>")

_EVERY_ARGUMENT = "{% for key, value in c.function.arguments | items %}"
_GEMMA = (
    "{% macro spelt(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, one in v | dictsort %}{{ key }}:{{ spelt(one) }}{{ ',' * (not loop.last) }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for one in v %}{{ spelt(one) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>{% endif %}{% for m in messages %}"
    "<|turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ spelt(c.function.arguments) }}<tool_call|>"
    "{% endfor %}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{{ '<|channel>thought\\n' if messages[-1].role == 'tool' }}{% endif %}"
)
_HARMONY = (
    "<|start|>system<|message|>{{ reasoning_effort }} {{ tools | tojson }}<|end|>{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %} to=functions.{{ c.name }}"
    "<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = _DEEPSEEK_TAGS = [
    f"<\uff5ctool\u2581{word.replace(' ', chr(0x2581))}\uff5c>"
    for word in ("calls begin", "call begin", "sep", "call end", "calls end")
]
# As the real one does, it ignores `tools`, and fails on arguments that are not text.
_DEEPSEEK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + CALLS_BEGIN
    + "{% for c in m.tool_calls %}" + CALL_BEGIN + "SPELLING" + CALL_END + "{% endfor %}" + CALLS_END
    + "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)  # fmt: skip

TEMPLATES = {
    "hermes": _HERMES,
    "hermes in letters": _HERMES,  # its vocabulary has no tokens for the tags
    "coder": _TURNS.replace(
        "TOOLS",
        "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}"
        "{% for key, value in t.function.parameters | items %}<{{ key }}>{{ value }}</{{ key }}>"
        "{% endfor %}{% endfor %}",
    ).replace(
        "CALL",
        "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
        "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}"
        "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    "llama": (
        "{% if tools %}<|start_header_id|>system<|end_header_id|>{{ tools | tojson(indent=1, ensure_ascii=true) }}"
        "<|eot_id|>{% endif %}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}"
        "{% for c in m.tool_calls %}" + _JSON_CALL.replace('"arguments"', '"parameters"') + "}{% endfor %}<|eot_id|>"
        "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"
    ),
    "nemo": _MISTRAL.replace(
        "CALLS",
        "[TOOL_CALLS][{% for c in m.tool_calls %}" + _JSON_CALL + ', "id": "{{ c.id }}"}{{ ", " * (not loop.last) }}'
        "{% endfor %}]",
    ),
    "small": _MISTRAL.replace("CALLS", _EACH.replace("ID", "[CALL_ID]{{ c.id }}")),
    "ministral": _MISTRAL.replace("CALLS", _EACH.replace("ID", "")),
    "glm": _TURNS.replace("TOOLS", "{{ tools | tojson }}").replace(
        "CALL",
        "<tool_call>{{ c.function.name }}" + _EVERY_ARGUMENT + "<arg_key>{{ key }}</arg_key>"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}</tool_call>",
    ),
    "gemma": _GEMMA,
    "harmony": _HARMONY,
    "deepseek": _DEEPSEEK.replace("SPELLING", "{{ c.function.name }}" + SEPARATOR + "{{ '' + c.function.arguments }}"),
    "r1": _DEEPSEEK.replace(
        "SPELLING", "function" + SEPARATOR + "{{ c.function.name }}\n```json\n{{ '' + c.function.arguments }}\n```"
    ),
    "granite": (  # it writes no calls
        "{% if tools %}<|start_of_role|>tools<|end_of_role|>Begin with <|tool_call|>. {{ tools | tojson }}</s>"
        "{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
}

_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_CHATML = ["<|im_start|>", "<|im_end|>"]
_BRACKETED = [
    "INST",
    "/INST",
    "AVAILABLE_TOOLS",
    "/AVAILABLE_TOOLS",
    "TOOL_RESULTS",
    "/TOOL_RESULTS",
    "THINK",
    "/THINK",
]
_CONTROLS = {"special": [f"[{word}]" for word in (*_BRACKETED, "TOOL_CALLS", "CALL_ID", "ARGS")]}
TOKENS = {
    "hermes": {"plain": _TAGS, "special": _CHATML},
    "hermes in letters": {"special": _CHATML},
    "coder": {"plain": _TAGS, "special": _CHATML},
    "llama": {"special": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]},
    **dict.fromkeys(["nemo", "small", "ministral"], _CONTROLS),
    "glm": {"plain": [*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"], "special": _CHATML},
    "gemma": {
        "special": [
            *("<|turn>", "<turn|>", "<|channel>", "<channel|>"),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'),
        ]
    },
    "harmony": {
        "special": [f"<|{word}|>" for word in ("start", "end", "message", "channel", "constrain", "call", "return")]
    },
    **{family: {"plain": _DEEPSEEK_TAGS, "special": _CHATML} for family in ("deepseek", "r1")},
    "granite": {"special": ["<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]},
}


def folder(family, parent, form="tokenizer.json", template=None):
    """The path of a model, made under `parent`. `form` is one of `respelt.FORMS`."""
    return respelt.model(form, parent, **TOKENS[family], template=template or TEMPLATES[family])[0]


def as_spelt(text):
    """The pocket tokenizer prints a space for each U+2581 in DeepSeek's tags. This gives them their spelling back."""
    for tag in _DEEPSEEK_TAGS:
        text = text.replace(tag.replace("\u2581", " "), tag)
    return text


def ids_of(llm, text):
    """Those of a text that continues another. Markers in it are tokens."""
    return llm.tokenize(f"\n{text}")[len(llm.tokenize("\n")) :]


@contextmanager
def saying(llm, text):
    """Every answer is this text, and then an end token. It takes the place of the request's grammar."""
    tokenizer, prepare = llm.served().tokenizer, llm.prepare
    tokens = tokenizer.special | tokenizer.added
    parts = map(grammars.marker, split(text, any_of(tokens), tokens))
    script = grammars.Grammar(f"start: {' '.join(parts)}", "grammar")

    def scripted(*arguments):
        request = prepare(*arguments)
        return replace(request, constraint=partial(compiler_for(tokenizer).compile, script, Params(), request.end_ids))

    with patch.object(llm, "prepare", scripted):
        yield
