"""What the `speculation` option means for a loaded model, and what its steps cost on this device."""

import time

from cogmill.engine.drafts import Drafter, OwnText, SmallerModel, StepCosts
from cogmill.engine.sampling import Sampling
from cogmill.model.forward import DecodeSteps
from cogmill.model.graphs import padded_size
from cogmill.model.rows import padding
from cogmill.model.runner import ModelRunner
from cogmill.options import LoadOptions
from cogmill.params import Params

_TIMED_ROWS = 8  # where steps are not padded, and their cost grows in a line
_TIMINGS = 5  # of a step, whose first two on a CPU are slowed by Python, as it is run and then recorded
_SLOW_STEP = 0.2  # seconds, beside which Python's share is small, so that two timings are enough
_HOST_SECONDS = 0.0003  # until the engine has measured it: from one step's result to the next one's launch


def drafter(runner: ModelRunner, options: LoadOptions, weight_bytes: int) -> Drafter | None:
    if runner.verify is None:
        return None
    source = OwnText() if runner.draft_model is None else SmallerModel()
    if isinstance(options.speculation, int):
        return Drafter(source, options.speculation, options.verified_rows, None)
    idle = _HOST_SECONDS if runner.forward.backend.device.type == "cuda" else 0
    costs = measure_costs(runner, runner.verify, weight_bytes)
    return Drafter(source, runner.forward.capacity.drafts, options.verified_rows, costs, idle)


def measure_costs(runner: ModelRunner, verify: DecodeSteps, weight_bytes: int) -> StepCosts:
    """Rows are timed. A row's context is priced by the bytes that it reads, against those of the weights."""
    forward, seq_id = runner.forward, runner.spare_seq_id
    vocabulary, queued = forward.config.vocabulary, 3 if forward.backend.device.type == "cuda" else 1
    runner.sampler.assign(seq_id, Sampling(Params(), 0, (), vocabulary), [0], 1)

    def seconds(step: DecodeSteps, count: int) -> float:
        """A card is given a few steps at once, as it is in a run of plain steps, which leaves out the host's time."""
        # Each row has its own token, or a mixture would send them all to the same experts.
        rows = [padding(token=n % vocabulary, seq_id=seq_id) for n in range(count)]
        times: list[float] = []
        while len(times) < 2 or (len(times) < _TIMINGS and min(times) < _SLOW_STEP):
            started = time.perf_counter()
            for _ in range(queued):
                outputs = step(rows, None)
            outputs[-1].tolist()
            times.append((time.perf_counter() - started) / queued)
        return min(times)

    one, counts = seconds(runner.decode, 1), range(verify.sizes[-1] + 1)
    if verify.pads:
        timed = {size: one if size == 1 else max(one, seconds(verify, size)) for size in verify.sizes}
        by_rows = tuple(timed[padded_size(verify.sizes, count)] for count in counts)
    else:
        row = (seconds(verify, _TIMED_ROWS) - one) / (_TIMED_ROWS - 1)
        row = min(max(row, 0.01 * one), 0.8 * one)  # a timing beyond these was disturbed, and would last all day
        by_rows = tuple(one + (count - 1) * row for count in counts)
    draft_step = 0 if runner.draft_model is None else seconds(runner.draft_model.draft, 1)
    return StepCosts(by_rows, one * forward.bytes_per_token / weight_bytes, draft_step)
