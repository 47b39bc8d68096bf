"""One request's way through its constraint. It has read the tokens that the host has seen, and no others."""

import copy
from collections.abc import Sequence

import numpy as np

from cogmill.engine.sampling import Sampling
from cogmill.grammar.constraints import Constraint
from cogmill.grammar.faults import NOTHING_MATCHES, reworded
from cogmill.grammar.lexicon import Mask, allows
from cogmill.grammar.markers import Phase


class Guide:
    def __init__(self, constraint: Constraint, sampling: Sampling) -> None:
        lexicon = constraint.lexicon
        self._constraint, self._end_ids, self._place = constraint, sampling.end_ids, constraint.markers.start
        self._renewals = constraint.renewals  # at the time when its matcher was copied
        self._matcher = constraint.first and constraint.first.deep_copy()  # None while the grammar is dormant
        self._read: list[int] = []  # by the matcher
        self._woken = False  # by a marker
        self._verifies_drafts = True  # until its lexer has failed, which looking ahead may have caused
        drawable = lexicon.mask_below(sampling.vocabulary) & ~lexicon.mask_of(sampling.banned)
        self._ends = drawable & lexicon.mask_of(sampling.end_ids)
        self._others = drawable & ~self._ends
        self.free = self._others if constraint.markers.binds else drawable  # what a draw with no mask chooses from
        self.failure: str | None = None  # why its mask is empty

    @property
    def active(self) -> bool:
        """Whether the next draw needs a mask."""
        return self._matcher is not None or self._constraint.ban(self._place) is not None

    def advance(self, token: int) -> None:
        """A matcher that fails here gives an empty mask next, so that its answer cannot end as if it were whole."""
        constraint = self._constraint
        self._place, backlog = constraint.markers.read(self._place, token, constraint.lexicon.printed(token))
        if backlog is not None:
            self._woken = True
            self._read = [backlog] if isinstance(backlog, int) else constraint.lexicon.spelling.greedily(backlog)
            self._start_matcher()
        elif self._place.phase is Phase.THINKING:
            self._matcher = None
        elif self._matcher is not None:
            self._read.append(token)
            self._matcher.consume_token(token)

    def masks(self, drafts: Sequence[int] = ()) -> list[Mask | None]:
        """For the next draw, and for the one after each draft, as far as the drafts are worth verifying.

        None stands for `free`. If all are None, no draw of this step needs a mask.
        """
        first = self._mask()
        if self._has_failed() and self.failure is None:
            first = self._mask_after_failure()
        if self._matcher is not None and first is not None and not first.any():
            param, fault = self._constraint.param, self._matcher.get_error() or NOTHING_MATCHES
            self.failure = f"{param} could not be followed to its end: {reworded(fault, param)}"
        return self._look_ahead(first, drafts) if drafts and self._verifies_drafts else [first]

    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about."""
        tokens = [] if self._matcher is None else self._matcher.compute_ff_tokens()
        return tokens if all(allows(self._others, token) for token in tokens) else []

    def _start_matcher(self) -> None:
        constraint = self._constraint
        self._renewals = constraint.renewals
        compiled = constraint.later if self._woken else constraint.first
        assert compiled is not None
        self._matcher = compiled.deep_copy()
        self._matcher.consume_tokens(self._read)

    def _has_failed(self) -> bool:
        return self._matcher is not None and self._matcher.is_error()

    def _mask_after_failure(self) -> Mask | None:
        """A draft or another request may have spoiled the lexer, so only a failure with a new one counts."""
        constraint, self._verifies_drafts = self._constraint, False
        if self._renewals != constraint.renewals:  # another answer has made a new one already
            self._start_matcher()
        mask = self._mask()
        if self._has_failed() and constraint.try_renewal():
            self._start_matcher()
            mask = self._mask()
        if self._has_failed():
            constraint.spoiled = True
        return mask

    def _look_ahead(self, first: Mask | None, drafts: Sequence[int]) -> list[Mask | None]:
        """On a copy, since a rollback undoes no error, and miscounts an ordinary token that was matched by its id."""
        ahead, masks = copy.copy(self), [first]
        ahead._matcher, ahead._read = self._matcher and self._matcher.deep_copy(), []
        for draft in drafts:
            # Only the mask can tell: forced text has one spelling, though a matcher would read any.
            if draft in self._end_ids or not allows(self.free if masks[-1] is None else masks[-1], draft):
                break
            ahead.advance(draft)
            if (mask := ahead._mask()) is not None and not mask.any():  # left for a step of its own to meet
                return [self.free if first is None else first, *masks[1:]]
            masks.append(mask)
        return masks

    def _mask(self) -> Mask | None:
        if (matcher := self._matcher) is None:
            ban = self._constraint.ban(self._place)
            return None if ban is None else self.free & ~ban
        mask: Mask = np.frombuffer(matcher.compute_bitmask(), np.int32, len(self._others)) & self._others
        if matcher.is_accepting():
            mask |= self._ends
        return np.zeros_like(mask) if matcher.is_error() else mask
