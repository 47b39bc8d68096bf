"""Cutting plain text into the tokens of a GGUF vocabulary, as llama.cpp does it."""

import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import sentencepiece
import tokenizers
from tokenizers import pre_tokenizers

Cutter: TypeAlias = Callable[[str], list[int]]

_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows the case of ASCII letters alone, so every other letter is in both of these.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(digits: str, marks: str = "") -> str:
    letters = rf"\p{{L}}{marks}"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    """What a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each splits the words that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer((_by_letters("{1,3}"),), True, True),
        ("dbrx", "smaug-bpe"): PreTokenizer((_by_letters("{1,3}"),)),
        ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_by_letters(""),)),
        ("qwen35",): PreTokenizer((_by_letters("", r"\p{M}"),)),
        ("gpt-4o",): PreTokenizer((_by_case("{1,3}", f"{_CONTRACTION}?"),)),
        ("tekken", "pixtral"): PreTokenizer((_by_case(""),), True, True),
        ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
        ("gpt-2",): PreTokenizer((_GPT2,)),
    }.items()
    for name in names
}


def byte_level(spellings: Sequence[str], merges: Sequence[bytes], pre_tokenizer: PreTokenizer) -> Cutter:
    """GPT-2's kind, whose tokens are spelt with a visible character for each byte."""
    library = _bpe(spellings, merges, ignore_merges=pre_tokenizer.whole_words)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_characters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_characters])
    return lambda text: list(library.encode_batch_fast([text])[0].ids)  # this form frees the GIL


def by_lines(spellings: Sequence[str], merges: Sequence[bytes]) -> Cutter:
    """Gemma 4's kind: merges of whole characters, within a line or a run of line ends."""
    library = _bpe(spellings, merges, byte_fallback=True)
    line_ends = {spelling: n for n, spelling in enumerate(spellings) if spelling and not spelling.strip("\n")}

    def cut(text: str) -> list[int]:
        words = re.findall(r"[^\n]+|\n+", text.replace(" ", "▁"))
        merged = zip(words, library.encode_batch_fast(words), strict=True)
        return [n for word, own in merged for n in ([line_ends[word]] if word in line_ends else own.ids)]

    return cut


def _bpe(spellings: Sequence[str], merges: Sequence[bytes], **options: bool) -> tokenizers.Tokenizer:
    vocabulary = {spelling: n for n, spelling in enumerate(spellings) if spelling}
    pairs = []
    for merge in map(bytes.decode, dict.fromkeys(merges)):  # of two that are the same, the first counts
        middle = merge.find(" ", 1)
        left, right = merge[:middle], merge[middle + 1 :]
        if middle < 0 or left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise ValueError(f"the merge {merge[:80]!r} does not join two tokens into a third")
        pairs.append((left, right))
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, **options))


def by_scores(spellings: Sequence[str], scores: Sequence[float]) -> Cutter:
    """SentencePiece's kind, which joins the neighbours that make the token of the highest score.

    The library takes its model only as a protobuf, so this writes one, by the field numbers of its schema.
    """
    normal, unknown, byte = 1, 2, 6
    byte_spellings = {f"<0x{value:02X}>" for value in range(256)}
    if missing := byte_spellings.difference(spellings):
        raise ValueError(f"it has no token {min(missing)}")

    def piece(spelling: str, score: float, kind: int) -> bytes:
        return _field(1, _field(1, spelling.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind))

    # Text reaches the pieces with no plain spaces, so a name that has one can never be matched.
    pieces = [
        piece(spelling, score, byte if spelling in byte_spellings else normal)
        if spelling and "\0" not in spelling
        else piece(f" unused {n}", score, normal)
        for n, (spelling, score) in enumerate(zip(spellings, scores, strict=True))
    ]
    bpe_with_byte_fallback = _field(2, b"\x18\x02\x98\x02\x01")
    keeping_spaces = _field(3, b"\x18\x00\x20\x00")  # no dummy prefix, and no whitespace removed
    proto = b"".join([*pieces, piece(" unknown token", 0, unknown), bpe_with_byte_fallback, keeping_spaces])
    library = sentencepiece.SentencePieceProcessor(model_proto=proto)
    return lambda text: list(library.encode(text))


def _field(number: int, content: bytes) -> bytes:
    head, size = bytearray([number << 3 | 2]), len(content)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content
