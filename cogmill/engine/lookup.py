"""Drafts from a sequence's own text: what followed its last few tokens the last time that they stood together."""

from collections.abc import Sequence

_LONGEST = 4  # tokens in the longest n-gram that is indexed
_BACKLOG = 32  # of the tokens that arrive at once, only the last so many are guessed at one by one
# How often a match of each length is taken to be right, until the sequence has shown otherwise.
_PRIORS = (0.0, 0.15, 0.3, 0.4, 0.5, 0.55, 0.6, 0.65, 0.8)
_MEMORY = 0.9  # what is left of a guess's weight after the next one


class HitRate:
    """The share of recent guesses that were right. The prior counts as two of them."""

    def __init__(self, prior: float) -> None:
        self._prior, self._right, self._made = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._right + 2 * self._prior) / (self._made + 2)

    def note(self, right: bool) -> None:
        self.fade(_MEMORY)
        self._right, self._made = self._right + right, self._made + 1

    def fade(self, share: float) -> None:
        self._right, self._made = self._right * share, self._made * share


class Lookup:
    """Every token costs a few dictionary operations, however long the text is.

    Each one also shows whether the match before it was right, so the hit rates are known without drafting anything.
    """

    def __init__(self) -> None:
        self._after: dict[int, int] = {}  # an n-gram's hash → the position after its latest occurrence
        self._read = 0
        self._source = self._matched = 0  # the text's last `_matched` tokens also stand just before `_source`
        self._rates = [HitRate(prior) for prior in _PRIORS]

    def guess(self, tokens: Sequence[int], count: int) -> tuple[list[int], list[float]]:
        """The next `count` tokens, or none, and for each the chance that it is right if those before it are."""
        self._catch_up(tokens)
        if not self._matched:
            return [], []
        period = len(tokens) - self._source  # a guess that runs off the end of the text goes on with itself
        guesses = [tokens[self._source + n % period] for n in range(count)]
        return guesses, [self._rate(self._matched + n).value for n in range(count)]

    def _catch_up(self, tokens: Sequence[int]) -> None:
        if (end := len(tokens) - _BACKLOG) > self._read:
            for n in range(1, _LONGEST + 1):
                start = max(self._read + 1 - n, 0)
                grams = zip(*(tokens[start + offset : end] for offset in range(n)), strict=False)
                self._after.update(zip(map(hash, grams), range(start + n, end + 1), strict=False))
            self._read, self._matched = end, 0
        for end in range(self._read + 1, len(tokens) + 1):
            self._advance(tokens, end)
        self._read = len(tokens)

    def _advance(self, tokens: Sequence[int], end: int) -> None:
        right = self._matched > 0 and tokens[self._source] == tokens[end - 1]
        if self._matched:
            self._rate(self._matched).note(right)
        self._source, self._matched = self._source + 1, self._matched + 1 if right else 0
        for n in range(1, min(_LONGEST, end) + 1):
            gram = hash(tuple(tokens[end - n : end]))
            if n > self._matched and gram in self._after:  # a collision makes a poor guess, and no more
                self._source, self._matched = self._after[gram], n
            self._after[gram] = end

    def _rate(self, matched: int) -> HitRate:
        return self._rates[min(matched, len(self._rates) - 1)]
