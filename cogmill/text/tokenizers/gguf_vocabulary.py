"""The tokenizer in a GGUF file, with its special tokens and its chat template."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.gguf import GgufHeader
from cogmill.text.tokenizers import gguf_words
from cogmill.text.tokenizers.base import NO_MARKERS, Tokenizer, replaced, sentencepiece_bytes
from cogmill.text.tokenizers.gguf_words import PRE_TOKENIZERS, Cutter
from cogmill.text.tokenizers.tokenizer_json import byte_level_bytes

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
# A file has room for few end tokens, and old ones do not mark them as special, so llama.cpp goes by their spellings.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
)
_ENDS_IF_SPECIAL = ("</s>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")  # to Qwen and Gemma, `</s>` is HTML
_ASCII_SPACES = " \t\n\v\f\r"


def check_tokenizer(header: GgufHeader) -> None:
    """Refuse a tokenizer that we would have to guess at."""
    model, pre = header.metadata.get(f"{_KEY}model"), header.metadata.get(f"{_KEY}pre")
    if model not in ("llama", "gpt2", "gemma4"):
        raise ModelError(
            f"{header.path}: {_KEY}model={brief(model)}, and the native runtime knows llama, gpt2 and gemma4"
        )
    if model == "gpt2" and not (isinstance(pre, str) and pre in PRE_TOKENIZERS):
        known = ", ".join(PRE_TOKENIZERS)
        raise ModelError(
            f"{header.path}: {_KEY}pre={brief(pre)}, and the native runtime knows the pre-tokenizers {known}"
        )
    for key, value in header.metadata.items() if model != "llama" else ():  # for which llama.cpp has fixed rules
        if key.startswith((f"{_KEY}normalizer.", f"{_KEY}metaspace.")) and value not in (False, "never"):
            raise ModelError(f"{header.path}: {brief(key)} is not supported by the native runtime")


class GgufTokenizer(Tokenizer):
    def __init__(self, header: GgufHeader) -> None:
        check_tokenizer(header)
        self._header, model = header, header.metadata[f"{_KEY}model"]
        try:
            spellings = [token.decode() for token in self._list("tokens", bytes)]
            self._cut = self._cutter(model, spellings)
            kinds = self._list("token_type", int, [_NORMAL] * len(spellings))
        except (ValueError, RuntimeError, OverflowError) as error:
            raise ModelError(f"{header.path} has a damaged tokenizer: {error}") from None

        ids = {spelling: n for n, spelling in enumerate(spellings) if spelling}
        bos, eos = (
            self._token(role, len(spellings), n if model == "llama" else None) for n, role in ((1, "bos"), (2, "eos"))
        )
        declared = {eos, self._token("eot", len(spellings)), self._token("eom", len(spellings))}
        guessed = {ids[end] for end in _ENDS if end in ids}
        self.special = {s: n for s, n in ids.items() if kinds[n] in (_CONTROL, _UNKNOWN) or n in guessed}
        self.added = {s: n for s, n in ids.items() if kinds[n] == _USER_DEFINED and s not in self.special}
        guessed |= {self.special[end] for end in _ENDS_IF_SPECIAL if end in self.special}
        if "<|return|>" in ids and "<|end|>" in ids:  # in gpt-oss it closes a message, and the answer goes on
            guessed.remove(ids["<|end|>"])
        self.guessed_end_ids = frozenset(guessed - declared)
        self.end_ids = frozenset(n for n in guessed | declared if n is not None)

        to_bytes = byte_level_bytes if model == "gpt2" else sentencepiece_bytes
        self.pieces = [
            to_bytes(s) if kind in (_NORMAL, _BYTE) else b"" for s, kind in zip(spellings, kinds, strict=True)
        ]
        for spelling, n in (self.added | self.special).items():
            self.pieces[n] = to_bytes(spelling) if model != "gpt2" and spelling in self.added else spelling.encode()

        adds_bos = model != "gpt2" or PRE_TOKENIZERS[header.metadata[f"{_KEY}pre"]].adds_bos
        self.bos_id = bos if header.metadata.get(f"{_KEY}add_bos_token", adds_bos) or model == "gemma4" else None
        self.adds_space = model == "llama" and bool(header.metadata.get(f"{_KEY}add_space_prefix", True))
        self.template_tokens = {
            key: spellings[n] for key, n in (("bos_token", bos), ("eos_token", eos)) if n is not None
        }
        self.chat_template, self.tool_template = header.chat_template, header.tool_template
        # The file does not say that Phi-3's tokens swallow the spaces after them, so llama.cpp goes by its name.
        if any(word in str(header.metadata.get("general.name")).lower() for word in ("phi-3", "phi3")):
            self.stripping = tuple((self.special | self.added).keys() - {"<unk>", "<s>", "<|endoftext|>"})
        self._stripping_ids = {ids[spelling] for spelling in self.stripping}
        self._longest_first = sorted(self.added, key=lambda spelling: -len(spelling.encode()))

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[str] = NO_MARKERS) -> list[int]:
        ids: list[int] = []
        previous: str | int | None = None
        for part in self._with_added_tokens(parts, markers):
            if isinstance(part, int):
                ids.append(part)
            elif text := part.lstrip(_ASCII_SPACES) if previous in self._stripping_ids else part:
                new = self._cut(f" {text}" if self.adds_space else text)  # also after a special token
                ids += replaced(new, self._spelt_out(new, text, markers, self._cut))
            previous = part
        return ids

    def _with_added_tokens(self, parts: Sequence[str | int], markers: frozenset[str]) -> list[str | int]:
        """Join the texts that are neighbours, and take the added tokens out of them, the longest first."""
        joined: list[str | int] = []
        for is_text, group in groupby(parts, key=lambda part: isinstance(part, str)):
            run = list(group)
            joined += ["".join(map(str, run))] if is_text else run
        everything = "".join(part for part in joined if isinstance(part, str))
        for spelling in self._longest_first:
            if spelling in everything and spelling not in markers:
                joined = [new for part in joined for new in _split_at(part, spelling, self.added[spelling])]
        return joined

    def _cutter(self, model: str, spellings: list[str]) -> Cutter:
        if model == "llama":
            return gguf_words.by_scores(spellings, self._list("scores", int | float, [0.0] * len(spellings)))
        merges = self._list("merges", bytes)
        if model == "gemma4":
            return gguf_words.by_lines(spellings, merges)
        return gguf_words.byte_level(spellings, merges, PRE_TOKENIZERS[self._header.metadata[f"{_KEY}pre"]])

    def _list(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        """A list that has a `default` should be as long as that, with a value for each token."""
        values = self._header.read_list(_KEY + key) or default
        if not values or not isinstance(values[0], kind) or len(values) < len(default or ()):
            raise ValueError(f"{_KEY}{key} is missing, too short or of the wrong type")
        return values[: len(default or values)]

    def _token(self, role: str, count: int, default: int | None = None) -> int | None:
        n = self._header.metadata.get(f"{_KEY}{role}_token_id")
        return n if type(n) is int and 0 <= n < count else default


def _split_at(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    return [new for text in part.split(spelling) for new in (token, text) if new != ""][1:]
