"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cogmill.errors import InputError, brief
from cogmill.params import Params
from cogmill.result import TokenLogprob
from cogmill.serving.dialects.fields import Fields, flag, lora_of
from cogmill.serving.dialects.openai.request import check_generation_prompt, messages_of
from cogmill.serving.dialects.openai.tools import tools_of
from cogmill.serving.http.dialect import ApiRequest

if TYPE_CHECKING:
    from cogmill.llm import LLM

_FOR_TEMPLATE = ("chat_template_kwargs", "continue_final_message", "reasoning_effort")
_TOKENIZE = Fields(
    (
        *("model", "prompt", "messages", "add_special_tokens", "add_generation_prompt", "return_token_strs"),
        *("tools", "tool_choice", *_FOR_TEMPLATE),
    ),
    lacking={"chat_template": ()},
)
_DETOKENIZE = Fields(("model", "tokens"))


@dataclass(frozen=True)
class TokenRequest(ApiRequest):
    adds_bos: bool = True
    spells: bool = False


def parse_tokenize(models: Sequence[str], body: Any) -> TokenRequest:
    fields = _TOKENIZE.read(body)
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("give either prompt or messages", "prompt")
    if not isinstance(fields.get("prompt", ""), str):
        raise InputError(f"prompt should be text, not {brief(fields['prompt'])}", "prompt")
    check_generation_prompt(fields)
    values = {name: fields[name] for name in _FOR_TEMPLATE if name in fields}
    tools = tools_of(fields)
    values |= {"lora": lora_of(fields, models), "tools": tools.functions, "tool_choice": tools.choice}
    params = Params.parse(values)
    prompt = fields["prompt"] if "prompt" in fields else messages_of(fields)
    adds_bos, spells = flag(fields, "add_special_tokens", True), flag(fields, "return_token_strs")
    return TokenRequest(params.lora or models[0], [prompt], params, adds_bos=adds_bos, spells=spells)


def parse_detokenize(models: Sequence[str], body: Any) -> TokenRequest:
    fields = _DETOKENIZE.read(body)
    if not isinstance(tokens := fields.get("tokens"), list) or (tokens and not isinstance(tokens[0], int)):
        raise InputError(f"tokens should be a list of token ids, not {brief(tokens)}", "tokens")
    lora = lora_of(fields, models)
    return TokenRequest(lora or models[0], [tokens], Params(lora=lora))


def tokenize(llm: "LLM", request: TokenRequest) -> dict[str, Any]:
    (prompt,), lora = request.prompts, request.params.lora
    ids = llm.tokenize(prompt, lora, request.params)
    if isinstance(prompt, str) and not request.adds_bos:
        bos = llm.tokenize("", lora)
        if not prompt.startswith(llm.detokenize(bos, lora, special=True)):  # or it is the text's own
            del ids[: len(bos)]
    texts = [TokenLogprob(0, piece, None).text for piece in llm.pieces(ids, lora)] if request.spells else None
    return {"count": len(ids), "max_model_len": llm.context_length, "tokens": ids, "token_strs": texts}


def detokenize(llm: "LLM", request: TokenRequest) -> dict[str, Any]:
    tokens: Sequence[Any] = request.prompts[0]
    return {"prompt": llm.detokenize(tokens, request.params.lora, special=True)}


def tokenizer_info(llm: "LLM", lora: str | None) -> dict[str, Any]:
    """The fields of a `tokenizer_config.json` that a client needs in order to do without the model's files."""
    tokenizer = llm.served(lora).tokenizer
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    tokens = {role: tokenizer.template_tokens.get(role) or None for role in roles}
    return {**tokens, "chat_template": tokenizer.chat_template, "model_max_length": llm.context_length}
