"""The room that the KV cache leaves for steps."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import pocket

from cogmill.formats.config import read_config
from cogmill.formats.containers import open_checkpoint
from cogmill.model import graphs, memory
from cogmill.options import LoadOptions


@pytest.mark.parametrize("max_batch", [1, 16, 32, 256])
@pytest.mark.parametrize("speculation", ["off", "auto", 7, 15])
def test_a_gpu_leaves_room_for_every_tensor_as_wide_as_the_vocabulary(max_batch, speculation):
    folder, options = pocket.POCKET / "fp16", LoadOptions(max_batch=max_batch, speculation=speculation)
    config = open_checkpoint(folder, list(folder.glob("*.safetensors"))).config
    narrow, wide = (
        memory.working_bytes(replace(config, vocabulary=size), options, torch.device("cuda")) for size in (1, 2)
    )
    steps = [rows for rows in (max_batch, options.verified_rows) if rows]
    logits = (1 + graphs.ADAPTER_SETS) * sum(sum(graphs.batch_sizes(rows)) for rows in steps)  # of each graph
    draws, state, masked_draw = 3 * sum(steps), 4 * max_batch, 4 * max(steps)
    assert (wide - narrow) // 4 >= logits + draws + state + masked_draw


@given(st.integers(2**29, 2**33), st.integers(1, 64), st.sampled_from([None, 512]))
def test_dequantized_weights_take_only_what_a_full_batch_cannot_use(free, max_batch, cache_tokens):
    card, options = torch.device("cuda"), LoadOptions(max_batch=max_batch, cache_tokens=cache_tokens)
    models, free = [(read_config(pocket.POCKET / "fp16"), torch.half)], free + 2**27
    capacity = memory.plan_capacity(models, 2**17, options, free, card)
    room = memory.bytes_for_dense_weights(models, capacity, options, free, card)
    assert room >= 0 and memory.plan_capacity(models, 2**17, options, free - room, card) == capacity
    assert not room or (capacity.pages * 64 >= max_batch * 2**17 and cache_tokens is None)
