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
from cogmill.engine.snapshots import Snapshots
from cogmill.engine.windows import WindowPages, Windows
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
    window: int | None = None  # of the layers that have a pool of pages of their own
    window_pages: int = 0  # in that pool: enough for one sequence's window and a chunk
    snapshots: int = 0  # only a recurrent model has any
    drafts: int = 0  # the most that a sequence has in a step

    @property
    def slots(self) -> int:
        """A recurrent model's states: one for each seq_id, a spare one, and then the snapshots."""
        return self.max_batch + 1 + self.snapshots


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # the prompt, then the drawn tokens that the host has seen
    limit: int  # the length at which it ends
    end_ids: Collection[int] = ()
    salt: bytes | None = b""  # what decides its cache besides the tokens; None to share nothing
    lora: AdapterSlot | None = None  # which must be in the pool while it runs
    prompt_length: int = field(init=False)
    prefill_length: int = field(init=False)  # the tokens that take prompt steps: more, past the short context
    in_flight: int = 0  # tokens drawn on the device that the host has not seen yet
    computed: int = 0  # positions that are in the cache, or will be when the scheduled steps have run
    seq_id: int = -1  # its row in the sampler's state, while it runs
    pages: list[int] = field(default_factory=list)
    window: WindowPages = field(default_factory=WindowPages)
    snapshot_at: Collection[int] = ()  # the positions before which its state is worth keeping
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
    # Copies of a recurrent model's state, each from one slot to another: those before the step, and those after it.
    restores: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)


class Drafter(Protocol):
    def __call__(self, sequences: list[Sequence], rows: int, *, full: bool) -> list[list[int]]: ...

    def note_idle(self, seconds: float) -> None: ...


class Scheduler(Generic[S]):
    def __init__(self, capacity: Capacity, drafter: Drafter | None = None, loras: AdapterSlots | None = None) -> None:
        self.capacity, self._drafter = capacity, drafter
        self.pool, self.loras = PagePool(capacity.pages), loras or AdapterSlots(0)
        self.windows = Windows(capacity.window, capacity.window_pages, capacity.chunk) if capacity.window else None
        self._snapshots = Snapshots(range(capacity.max_batch + 1, capacity.slots)) if capacity.snapshots else None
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
        if self.windows is not None:
            for sequence in self.running:
                self.windows.slide(sequence.window, sequence.computed)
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
            if sequence.seq_id < 0:  # an older one has just taken its pages
                break
            start, stop = sequence.computed, sequence.prefill_length
            if stop - start > budget:
                stop = start + budget // PAGE * PAGE
            stop = min([stop, *(at for at in sequence.snapshot_at if at > start)])
            if (visible := visible - stop) < 0 or not self._make_room(sequence, stop):
                break
            budget -= stop - start
            step.pieces.append(self._advance(sequence, stop))
            for pool, pages in self._holdings(sequence):
                for n in range(start // PAGE, min(stop // PAGE, len(sequence.keys))):
                    pool.publish(pages[n], sequence.keys[n])
        self._save_snapshots(step)
        return step if step.pieces else None

    def _save_snapshots(self, step: Step[S]) -> None:
        """They exist only once the step has run, so none of its own sequences may have resumed from them."""
        for sequence, _, stop, _ in step.pieces:
            if self._snapshots is not None and stop in sequence.snapshot_at:
                key = sequence.keys[stop // PAGE - 1]
                if key not in self._snapshots:
                    step.saves.append((sequence.seq_id, self._snapshots.add(key)))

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
        cached = self.pool.cached(reusable)
        reused = reusable[: next((n for n in range(cached, 0, -1) if self._can_resume(reusable, n)), 0)]
        spare = len(self.running)  # a page stays free for each, or the newcomer would soon be set aside again
        if not self.pool.has_room(reused, pages_for(sequence.length), spare):
            return None
        if self.windows is not None:
            if not self.windows.has_room(reused, sequence.length, spare):
                return None
            sequence.window = self.windows.resume(reused)
        sequence.pages = self.pool.claim(reused, pages_for(sequence.length))
        sequence.computed, sequence.seq_id = len(reused) * PAGE, self._seq_ids.pop()
        if self._snapshots is not None:
            if reused:
                step.restores.append((self._snapshots.use(reused[-1]), sequence.seq_id))
            # One goes where it parts from an earlier prompt, and one at its end. Each costs a step, and must save more.
            worthwhile = sequence.computed + self.capacity.busy_chunk // 2
            sequence.snapshot_at = {at for at in (cached * PAGE, len(reusable) * PAGE) if at >= worthwhile}
        self.reused_tokens += sequence.computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if sequence.lora is not None:
            self.loras.acquire(sequence.lora)
        del self.waiting[sequence]
        self.running.append(sequence)
        step.admitted.append(sequence)
        return sequence

    def _can_resume(self, keys: list[bytes], count: int) -> bool:
        """Whether every kind of layer has kept what it needs to go on after so many pages."""
        has_state = self._snapshots is None or keys[count - 1] in self._snapshots
        return has_state and (self.windows is None or self.windows.can_resume(keys, count))

    def _holdings(self, sequence: S) -> list[tuple[PagePool, list[int]]]:
        """Each pool, with the sequence's pages in it."""
        in_windows = [] if self.windows is None else [(self.windows.pool, sequence.window.pages)]
        return [(self.pool, sequence.pages), *in_windows]

    def _make_room(self, sequence: S, stop: int) -> bool:
        """Give it pages up to `stop`, by setting aside the youngest if need be, which may be itself."""
        while sequence.seq_id >= 0 and not all(pool.extend(pages, stop) for pool, pages in self._holdings(sequence)):
            self._set_aside(self.running[-1])
        return sequence.seq_id >= 0

    def _decode_step(self, decoding: list[S]) -> Step[S] | None:
        """One row for each sequence. Spare rows go to those that are recomputing their drawn tokens."""
        stops, spare_rows = {}, self.capacity.max_batch - len(decoding)
        for sequence in decoding:
            extra = min(sequence.length - sequence.computed - 1, spare_rows)
            stop = sequence.computed + 1 + extra
            if self._make_room(sequence, stop):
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
            for pool, pages in (holdings := self._holdings(sequence)):
                if pool.free >= len(self.running):
                    pool.extend(pages, sequence.length + len(tokens))
            end, short = PAGE * min(len(pages) for _, pages in holdings), self.capacity.short_context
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
        if self.windows is not None:
            self.windows.release(sequence.window)
        if sequence.lora is not None:
            self.loras.release(sequence.lora)
        self._seq_ids.append(sequence.seq_id)
        sequence.seq_id, sequence.pages, sequence.window, sequence.computed = -1, [], WindowPages(), 0
