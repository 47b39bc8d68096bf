"""A replayed step gives what the step itself gives, whatever the step is made of."""

import pytest
import torch
from support import pocket

from cogmill.kernels.cpu import activation, library
from cogmill.kernels.cpu.replay import PLAIN_RUNS, Replays

pytestmark = pytest.mark.skipif(library.library() is None, reason="needs gcc")


def gate(x):
    return activation.gate(x[None], x.shape[1] // 2, torch.float32)


def kernels_alone(x, state):
    early = gate(x)  # it must outlive the blocks that are lent after it
    return gate(gate(gate(x))), gate(x), early


def with_pytorch_between(x, state):
    state.mul_(0.5).add_(gate(x)[:, :4].sum())
    doubled = torch.cat([gate(x), gate(x * state[0])], 1).to(torch.float64).float()
    doubled[:, :3] = state[1]
    return gate(doubled), *gate(x).max(1), torch.zeros(2).add_(state)


def reads_a_list(x, state):
    return (gate(x) * x[0].tolist()[0],)


def reads_an_array(x, state):
    return (gate(x) * float(x.numpy()[0, 0]),)


def branches(x, state):
    return (gate(x) if x[0, 0] > 0 else -gate(x),)


def selects(x, state):
    return (gate(x)[gate(x) > 0],)


def changes_a_constant(x, state):
    return (torch.tensor([1.0]).add_(x[0, 0]),)


REPLAYED = [kernels_alone, with_pytorch_between]


@pytest.mark.parametrize("step", [*REPLAYED, reads_a_list, reads_an_array, branches, selects, changes_a_constant])
@torch.inference_mode()
def test_a_step(step):
    buffer, ours, theirs, calls = torch.empty(3, 256), torch.ones(2), torch.ones(2), []
    replays = Replays(lambda x, setting: calls.append(setting) or step(x * setting, ours))
    for _ in range(PLAIN_RUNS + 6):
        for rows, setting in [(1, 1), (3, 1), (3, 2)]:
            x = buffer.normal_()[:rows]
            assert all(map(torch.equal, replays(x, setting), step(x * setting, theirs)))
    assert len(calls) == 3 * (PLAIN_RUNS + (1 if step in REPLAYED else 6))


def test_a_model_decodes_with_no_kernel_called_from_python(monkeypatch):
    def calls_for(tokens, lora):
        called.clear()
        llm.generate([1, 5, 6], lora=lora, seed=0, min_new_tokens=tokens, max_new_tokens=tokens)
        return len(called)

    called, call = [], library.call
    monkeypatch.setattr(library, "call", lambda name, **arguments: called.append(name) or call(name, **arguments))
    with pocket.load("gptq-4bit", speculation="off") as llm:
        for lora in (None, "lora-robot"):
            calls_for(PLAIN_RUNS + 2, lora)
            assert calls_for(6, lora) == calls_for(1, lora) > 0
