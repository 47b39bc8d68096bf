"""What a schema costs its own stream and the one beside it. A mask's cost follows the vocabulary, so it is real."""

from statistics import median
from typing import Any

from bench.cases import Figures
from cogmill import LLM, Params
from cogmill.stream import Stream

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PROMPT = [
    {"role": "user", "content": "List many imaginary people as JSON, with name, age, city and a short biography."}
]
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "city": {"enum": ["Lisbon", "Nairobi", "Osaka", "Quito"]},
    "biography": {"type": "string"},
}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 1000}  # so that only the token limit ends it
_TOOLS = [
    {
        "name": f"save_{n}",
        "parameters": {
            "properties": {"people": {"items": {"type": "object"}, "minItems": 99, "type": "array"}},
            "required": ["people"],
        },
    }
    for n in range(100)
]


def rates(model: str, device: str, repeats: int, tokens: int = 96) -> Figures:
    """The cases take turns, after a round that warms up. Drafts are off, but where a figure's name says otherwise."""
    with LLM(model, device=device, speculation="off", max_seq_len=512) as llm:
        rounds = [
            [
                _rate(llm, tokens, held=False),
                _rate(llm, tokens, held=True),
                _beside(llm, tokens, held=False),
                _beside(llm, tokens, held=True),
            ]
            for _ in range(repeats + 1)
        ]
    free, held, beside_free, beside_held = map(median, zip(*rounds[1:], strict=True))
    with LLM(model, device=device, max_seq_len=512) as llm:
        drafted = median([_rate(llm, tokens, held=True) for _ in range(repeats + 1)][1:])
    with LLM(model, device=device, speculation="off", max_seq_len=8192) as llm:
        ids = llm.tokenize(_PROMPT, params=Params.parse({"tools": _TOOLS}))
        length: dict[str, Any] = {"max_new_tokens": tokens, "seed": 0}
        pairs = [
            (
                _rate_of(llm.stream(ids, min_new_tokens=tokens, **length)),
                _rate_of(llm.stream(_PROMPT, tools=_TOOLS, tool_choice="required", **length)),
            )
            for _ in range(repeats + 1)
        ]
    after_tools, calling = map(median, zip(*pairs[1:], strict=True))
    return {
        "free (tokens/s)": free,
        "with a schema (tokens/s)": held,
        f"with a schema over free (target {0.8 if device == 'cuda' else 0.9})": held / free,
        "with a schema and drafts (tokens/s)": drafted,
        "free, beside a free one (tokens/s)": beside_free,
        "free, beside a schema (tokens/s)": beside_held,
        "beside a schema over beside a free one (target 0.9)": beside_held / beside_free,
        "calling one of 100 tools over free, after the same prompt (target 0.9)": calling / after_tools,
    }


def _stream(llm: LLM, tokens: int, *, held: bool) -> Stream:
    length = {"json_schema": _SCHEMA} if held else {"min_new_tokens": tokens}
    return llm.stream(_PROMPT, max_new_tokens=tokens, seed=0, **length)


def _rate(llm: LLM, tokens: int, *, held: bool) -> float:
    return _rate_of(_stream(llm, tokens, held=held))


def _rate_of(stream: Stream) -> float:
    """Of the tokens after the first."""
    count, times = stream.result().completion_tokens, stream.times
    assert times.first_token is not None and times.last_token is not None
    return (count - 1) / (times.last_token - times.first_token)


def _beside(llm: LLM, tokens: int, *, held: bool) -> float:
    """A free stream's rate, while another runs from before its start until after its end."""
    with _stream(llm, 4 * tokens, held=held) as other:
        while not other.completion_tokens:
            other.read(1)
        return _rate(llm, tokens, held=False)
