"""What the `speculation` option means for a loaded model, and what its steps cost on this device."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from cogmill.engine.drafts import Drafter, OwnText, SmallerModel, StepCosts
from cogmill.model.rows import Row, padding
from cogmill.model.runner import ModelRunner
from cogmill.options import MAX_DRAFTS, LoadOptions
from cogmill.request import Params
from cogmill.sampling import Sampling

_TIMED_ROWS = 8
_HOST_SECONDS = 0.0003  # an allowance for reading one step's result and launching the next, with the card idle


def drafter(runner: ModelRunner, options: LoadOptions, weight_bytes: int) -> Drafter | None:
    if options.speculation == "off":
        return None
    source = OwnText() if runner.draft_model is None else SmallerModel()
    if options.speculation == "auto":
        return Drafter(source, MAX_DRAFTS, options.verified_rows, measure_costs(runner, weight_bytes))
    return Drafter(source, options.speculation, options.verified_rows, None)


def measure_costs(runner: ModelRunner, weight_bytes: int) -> StepCosts:
    """A row's cost is timed. That of its context is the bytes that it reads, against those of the weights."""
    forward, on_gpu = runner.forward, runner.forward.backend.device.type == "cuda"
    runner.sampler.assign(0, Sampling(Params(), 0, (), forward.model.config.vocabulary), [0], 1)

    def seconds(step: Callable[[list[Row], bool], Sequence[Tensor]], rows: int) -> float:
        # Each row has its own token, or a mixture would send them all to the same experts.
        spare, times = padding(forward.spare_page, draws=True), []
        timed = [spare._replace(fields=(n % forward.model.config.vocabulary, *spare.fields[1:])) for n in range(rows)]
        for _ in range(5 if on_gpu else 2):
            started = time.perf_counter()
            step(timed, False)[-1].tolist()
            times.append(time.perf_counter() - started)
        return min(times)

    one, several = seconds(runner.decode, 1), seconds(runner.verify, _TIMED_ROWS)
    return StepCosts(
        row=max(0.01, (several / one - 1) / (_TIMED_ROWS - 1)),
        context=forward.bytes_per_token / weight_bytes,
        verifying=_HOST_SECONDS / one if on_gpu else 0,
        draft_step=0 if runner.draft_model is None else seconds(runner.draft_model.draft, 1) / one,
    )
