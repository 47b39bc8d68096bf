"""The room that the KV cache leaves for steps."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import pocket

from cogmill.engine.pages import RESERVED_PAGES, pages_for
from cogmill.engine.windows import pages_while_decoding
from cogmill.formats.config.model import parse_config, read_config
from cogmill.formats.containers import open_checkpoint
from cogmill.model import graphs, memory, state
from cogmill.options import LoadOptions

CARD = torch.device("cuda")


def whole(config):
    return memory.Part(config, torch.half, range(config.layers))


def plan_for(config, natural, options, free):
    return memory.MemoryPlan([memory.Room(CARD, free, [whole(config)])], natural, options)


@pytest.mark.parametrize("max_batch", [1, 16, 32, 256])
@pytest.mark.parametrize("speculation", ["off", "auto", 7, 15])
def test_a_gpu_leaves_room_for_every_tensor_as_wide_as_the_vocabulary(max_batch, speculation):
    folder, options = pocket.POCKET / "fp16", LoadOptions(max_batch=max_batch, speculation=speculation)
    config = open_checkpoint(folder, list(folder.glob("*.safetensors"))).config
    narrow, wide = (memory.working_bytes(whole(replace(config, vocabulary=size)), options, CARD) for size in (1, 2))
    steps = [rows for rows in (max_batch, options.verified_rows) if rows]
    logits = (1 + graphs.ADAPTER_SETS) * sum(sum(graphs.batch_sizes(rows)) for rows in steps)  # of each graph
    draws, state, masked_draw = 3 * sum(steps), 4 * max_batch, 4 * max(steps)
    assert (wide - narrow) // 4 >= logits + draws + state + masked_draw


@given(st.integers(2**29, 2**33), st.integers(1, 64), st.sampled_from([None, 512]))
def test_dequantized_weights_take_only_what_a_full_batch_cannot_use(free, max_batch, cache_tokens):
    config, options = read_config(pocket.POCKET / "fp16"), LoadOptions(max_batch=max_batch, cache_tokens=cache_tokens)
    plan = plan_for(config, 2**17, options, free := free + 2**27)
    room = plan.bytes_for_dense_weights(capacity := plan.capacity())
    assert room >= 0 and plan_for(config, 2**17, options, free - room).capacity() == capacity
    assert not room or (capacity.pages * 64 >= max_batch * 2**17 and cache_tokens is None)


def default_config(model_type):
    return parse_config({"model_type": model_type}, Path("config.json"))


@given(
    st.sampled_from(["llama", "mistral", "gemma3_text", "gemma4_text", "gpt_oss", "qwen3_5_text", "qwen3_next"]),
    st.integers(2**33, 2**36),
    st.integers(1, 64),
    st.sampled_from([8, 16]),
)
def test_what_the_layers_allocate_fits_and_one_request_can_always_finish(model_type, free, max_batch, bits):
    config, options = default_config(model_type), LoadOptions(max_batch=max_batch, cache_bits=bits)
    plan = plan_for(config, 2**17, options, free).capacity()
    window_pages = plan.window_pages if plan.window else plan.pages
    counts = state.Counts(RESERVED_PAGES + plan.pages, RESERVED_PAGES + window_pages, plan.slots, plan.drafts)
    states = {id(own): own for own in state.allocate(config.mixers, counts, torch.half, torch.device("meta"), bits)}
    taken = sum(part.nbytes for own in states.values() for part in vars(own).values() if isinstance(part, torch.Tensor))
    assert taken + memory.working_bytes(whole(config), options, CARD) <= free
    assert plan.pages >= pages_for(plan.context) and 1 <= plan.max_batch <= max_batch
    if plan.window:
        assert plan.window_pages >= min(plan.pages, pages_while_decoding(plan.window) + pages_for(plan.chunk))
    assert bool(plan.snapshots) == model_type.startswith("qwen")


def test_sliding_layers_leave_their_room_to_the_context():
    """Five layers in six slide here."""
    sliding = default_config("gemma3_text")
    keeping = replace(sliding, mixers=tuple(replace(mixer, window=None) for mixer in sliding.mixers))
    longer, shorter = (
        plan_for(config, 2**20, LoadOptions(max_batch=4), 2**33).capacity().context for config in (sliding, keeping)
    )
    assert longer > 3 * shorter
