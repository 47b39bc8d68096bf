"""A prompt that was made by filling in a template. What filled a placeholder stays text, whatever it spells."""

from collections.abc import Iterable


class Filled(str):
    """The prompt's text, which remembers where its placeholders were. Any change to it gives a plain string."""

    spans: tuple[tuple[int, int], ...] = ()  # the start and the end of each filling, in order


def filling(text: str) -> Filled:
    """The part of a prompt that stands in a placeholder."""
    part = Filled(text)
    part.spans = ((0, len(text)),)
    return part


def joined(parts: Iterable[str]) -> Filled:
    texts, spans, length = [], [], 0
    for part in parts:
        if isinstance(part, Filled):
            spans += [(length + start, length + end) for start, end in part.spans]
        texts.append(part)
        length += len(part)
    whole = Filled("".join(texts))
    whole.spans = tuple(spans)
    return whole


def outline(prompt: str) -> str:
    """The template's own text, with `{}` for each filling. A plain string is its own outline."""
    if not isinstance(prompt, Filled):
        return prompt
    starts = [0, *(end for _, end in prompt.spans)]
    ends = [*(start for start, _ in prompt.spans), len(prompt)]
    return "{}".join(prompt[start:end] for start, end in zip(starts, ends, strict=True))
