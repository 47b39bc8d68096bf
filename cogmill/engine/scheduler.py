"""What runs next. Plain Python over integers: no tensors, threads or clocks.

A step is either chunks of prompts or drawn tokens, never both, and the two kinds take turns. A token always goes
through the kind of step that suits its origin, even when it is recomputed, and only prompt pages are shared. That is
what makes a sequence's numbers the same under any load.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from cogmill.engine.adapter_slots import AdapterSlot, AdapterSlots
from cogmill.engine.pages import PagePool, pages_for, prefix_keys
from cogmill.kernels.kv_cache import PAGE
from cogmill.result import FinishReason


@dataclass(frozen=True)
class Capacity:
    context: int
    max_batch: int
    pages: int  # at least one context's worth, so the oldest sequence can always finish
    chunk: int  # prompt tokens in a step; a multiple of PAGE
    busy_chunk: int  # the same, while other sequences are waiting for their next token
    # Past this length every position is rotated in another way, as under longrope, so a sequence's cache is stale.
    short_context: int | None = None


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # the prompt, then the drawn tokens that the host has seen
    limit: int  # the length at which it ends
    end_ids: Collection[int] = ()
    salt: bytes | None = b""  # what decides its cache besides the tokens; None to share nothing
    lora: AdapterSlot | None = None  # which must be in the pool while it runs
    prompt_length: int = field(init=False)
    prefill_length: int = field(
        init=False
    )  # the tokens that take prompt steps: more, once it has left the short context
    in_flight: int = 0  # tokens drawn on the device that the host has not seen yet
    computed: int = 0  # positions that are in the cache, or will be when the scheduled steps have run
    seq_id: int = -1  # its row in the sampler's state, while it runs
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(init=False, repr=False)
    cached_tokens: int | None = None  # of its prompt, those that the prefix cache had when it first ran
    drafted: int = 0
    accepted: int = 0  # of those
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = self.prefill_length = len(self.tokens)
        self.keys = [] if self.salt is None else prefix_keys(self.tokens, self.salt)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight


S = TypeVar("S", bound=Sequence)


class Piece(NamedTuple, Generic[S]):
    sequence: S
    start: int
    stop: int
    draws: bool  # whether the token at `stop` is drawn from this piece's last row


@dataclass(frozen=True)
class Step(Generic[S]):
    prefill: bool  # or else decode
    pieces: list[Piece[S]]
    admitted: list[S]  # sequences that have just been given a seq_id
    # Guesses at the tokens from a piece's `stop` on, each a further row. The scheduler must be told the result of a
    # step that has any before it is asked for the next.
    drafts: dict[S, list[int]] = field(default_factory=dict)


class Drafter(Protocol):
    def __call__(self, sequences: list[Sequence], rows: int, *, full: bool) -> list[list[int]]: ...

    def note_idle(self, seconds: float) -> None: ...


class Scheduler(Generic[S]):
    def __init__(self, capacity: Capacity, drafter: Drafter | None = None, loras: AdapterSlots | None = None) -> None:
        self.capacity, self._drafter = capacity, drafter
        self.pool, self.loras = PagePool(capacity.pages), loras or AdapterSlots(0)
        self.waiting: OrderedDict[S, None] = OrderedDict()  # in the order in which they may start
        self.running: list[S] = []  # in the order in which they started
        self.reused_tokens = self.preemptions = self.drafted_tokens = self.accepted_tokens = 0
        self._seq_ids = list(range(capacity.max_batch))
        self._prompts_went_last = False

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """Its pages are free at once, even with a step in flight: whatever writes them next is queued after it."""
        sequence.ended = True
        self.waiting.pop(sequence, None)
        if sequence.seq_id >= 0:
            self._evict(sequence)
        sequence.lora = None

    def record(self, sequence: S, token: int, *, after_draft: bool = False) -> FinishReason | None:
        """`after_draft` says that the token before was an accepted draft, whose row in the cache therefore stands."""
        sequence.tokens.append(token)
        if after_draft:
            sequence.computed += 1
            sequence.accepted += 1
            self.accepted_tokens += 1
        else:
            sequence.in_flight -= 1
        at_limit = len(sequence.tokens) == sequence.limit
        finish: FinishReason | None = "stop" if token in sequence.end_ids else "length" if at_limit else None
        if finish:
            self.remove(sequence)
        return finish

    def next(self) -> Step[S] | None:
        for sequence in [s for s in reversed(self.running) if self._left_short_context(s)]:
            self._requeue(sequence)
        decoding = [s for s in self.running if s.computed >= s.prefill_length and s.length < s.limit]
        step = None
        if not (decoding and self._prompts_went_last):
            step = self._prompt_step(self.capacity.busy_chunk if decoding else self.capacity.chunk)
        self._prompts_went_last = step is not None
        return step or self._decode_step(decoding)

    def _prompt_step(self, budget: int) -> Step[S] | None:
        step: Step[S] = Step(True, [], [])
        unfinished = [s for s in reversed(self.running) if s.computed < s.prefill_length]
        visible = max(self.capacity.context, self.capacity.chunk)  # bounds the keys that attention gathers
        while budget >= PAGE and (sequence := unfinished.pop() if unfinished else self._admit(step)):
            start = sequence.computed
            stop = (
                sequence.prefill_length if sequence.prefill_length - start <= budget else start + budget // PAGE * PAGE
            )
            if (visible := visible - stop) < 0:
                break
            budget -= stop - start
            step.pieces.append(self._advance(sequence, stop))
            for page in range(start // PAGE, min(stop // PAGE, len(sequence.keys))):
                self.pool.publish(sequence.pages[page], sequence.keys[page])
        return step if step.pieces else None

    def _admit(self, step: Step[S]) -> S | None:
        sequence = next(iter(self.waiting), None)
        if sequence is not None and sequence.lora is not None and self._seq_ids and not self.loras.fits(sequence.lora):
            # Only those with no adapter may pass it, so the pool empties and its turn comes.
            sequence = next((other for other in self.waiting if other.lora is None), None)
        if sequence is None or not self._seq_ids or sequence.in_flight:
            return None
        if self._left_short_context(sequence):  # it goes on as if its tokens so far had come as a prompt
            sequence.prefill_length, sequence.keys = sequence.length, []
        reusable = sequence.keys[: (sequence.prefill_length - 1) // PAGE]  # the last token must run, for its logits
        # A page stays free for each running sequence, or the newcomer would soon be set aside again.
        claim = self.pool.claim(reusable, pages_for(sequence.length), spare=len(self.running))
        if claim is None:
            return None
        sequence.pages, sequence.computed, sequence.seq_id = claim[0], claim[1] * PAGE, self._seq_ids.pop()
        self.reused_tokens += sequence.computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if sequence.lora is not None:
            self.loras.acquire(sequence.lora)
        del self.waiting[sequence]
        self.running.append(sequence)
        step.admitted.append(sequence)
        return sequence

    def _decode_step(self, decoding: list[S]) -> Step[S] | None:
        """One row for each sequence. Spare rows go to those that are recomputing their drawn tokens."""
        stops, spare_rows = {}, self.capacity.max_batch - len(decoding)
        for sequence in decoding:
            extra = min(sequence.length - sequence.computed - 1, spare_rows)
            stop = sequence.computed + 1 + extra
            while sequence.seq_id >= 0 and len(sequence.pages) < pages_for(stop):
                if self.pool.free:
                    sequence.pages.append(self.pool.take())
                else:
                    self._set_aside(self.running[-1])
            if sequence.seq_id >= 0:
                spare_rows -= extra
                stops[sequence] = stop
        if not stops:
            return None
        drafts = {} if self._drafter is None else self._drafts(self._drafter, stops)
        return Step(False, [self._advance(sequence, stop) for sequence, stop in stops.items()], [], drafts)

    def _drafts(self, drafter: Drafter, stops: dict[S, int]) -> dict[S, list[int]]:
        """No sequence is set aside for a draft: it gets a new page only if each of the others could still have one."""
        drawing = [sequence for sequence, stop in stops.items() if stop == sequence.length]
        rows, drafts = sum(stop - sequence.computed for sequence, stop in stops.items()), {}
        guesses = drafter([*drawing], rows, full=len(self.running) == self.capacity.max_batch > 1)
        for sequence, tokens in zip(drawing, guesses, strict=True):
            if len(sequence.pages) < pages_for(sequence.length + len(tokens)) and self.pool.free >= len(self.running):
                sequence.pages.append(self.pool.take())
            end, short = len(sequence.pages) * PAGE, self.capacity.short_context
            if short is not None and sequence.prefill_length <= short:
                end = min(end, short)
            if tokens := tokens[: end - sequence.length]:
                drafts[sequence] = tokens
                sequence.drafted += len(tokens)
                self.drafted_tokens += len(tokens)
        return drafts

    def _advance(self, sequence: S, stop: int) -> Piece[S]:
        piece = Piece(sequence, sequence.computed, stop, draws=stop == sequence.length)
        sequence.computed = stop
        sequence.in_flight += piece.draws
        return piece

    def _set_aside(self, sequence: S) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _left_short_context(self, sequence: S) -> bool:
        short = self.capacity.short_context
        return short is not None and sequence.prefill_length <= short < sequence.length < sequence.limit

    def _requeue(self, sequence: S) -> None:
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _evict(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        if sequence.lora is not None:
            self.loras.release(sequence.lora)
        self._seq_ids.append(sequence.seq_id)
        sequence.seq_id, sequence.pages, sequence.computed = -1, [], 0
