"""Telling that a text is far past the context without encoding all of it, which takes some 400 times its size."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate, takewhile

from cogmill.errors import ContextLengthError
from cogmill.text.tokenizers.base import Tokenizer

_SLICE = 4096  # characters that are encoded at a time
_GAP = 64  # so much whitespace or more is looked at before counting


def too_long(tokens: int | str, context: int) -> ContextLengthError:
    return ContextLengthError(
        f"the prompt has {tokens} tokens, and the context holds {context} with the answer. "
        "Shorten it, or load the model with a larger max_seq_len",
        "prompt",
    )


def refuse_if_far_past(context: int, text: str, encode: Callable[[str], list[int]], tokenizer: Tokenizer) -> None:
    """Count tokens slice by slice. The count errs on the low side, so a text that passes may still be too long.

    A cut changes the tokens beside it, so those are not counted, and the bound has a margin besides.
    """
    bound, reach = context + context // 8 + 64, tokenizer.longest_piece + _GAP
    size = max(_SLICE, 8 * reach)
    if len(text) <= max(size, bound // 4):  # cheap enough to count exactly
        return

    def near_cut(ids: Iterable[int]) -> int:
        ends = accumulate(len(tokenizer.piece(token)) for token in ids)
        return 1 + len(list(takewhile(lambda end: end < reach, ends)))

    text, count = _without_swallowed_space(text, tokenizer.stripping), 0
    for start in range(0, len(text), size):
        ids = encode(text[start : start + size])
        count += max(0, len(ids) - near_cut(ids) - near_cut(reversed(ids)))
        if count > bound:
            raise too_long(f"more than {count}", context)


def _without_swallowed_space(text: str, stripping: tuple[str, ...]) -> str:
    """A token may take any amount of whitespace with it, which a slice without that token would count."""

    def kept(gap: re.Match[str]) -> str:
        return "" if text.endswith(stripping, 0, gap.start()) or text.startswith(stripping, gap.end()) else gap[0]

    return re.sub(rf"\s{{{_GAP},}}", kept, text) if stripping else text
