"""The room that the KV cache leaves for steps."""

from dataclasses import replace

import pytest
import torch
from support import pocket

from cogmill.formats.checkpoint import Checkpoint
from cogmill.model import graphs, memory
from cogmill.options import LoadOptions


@pytest.mark.parametrize("max_batch", [1, 16, 32, 256])
@pytest.mark.parametrize("speculation", ["off", "auto", 7, 15])
def test_a_gpu_leaves_room_for_every_tensor_as_wide_as_the_vocabulary(max_batch, speculation):
    folder, options = pocket.POCKET / "fp16", LoadOptions(max_batch=max_batch, speculation=speculation)
    config = Checkpoint(folder, list(folder.glob("*.safetensors"))).config
    narrow, wide = (
        memory.working_bytes(replace(config, vocabulary=size), options, torch.device("cuda")) for size in (1, 2)
    )
    steps = [rows for rows in (max_batch, options.verified_rows) if rows]
    logits = sum(2 * sum(graphs.batch_sizes(rows)) for rows in steps)  # of each graph, with adapters and without
    draws, state, masked_draw = 3 * sum(steps), 4 * max_batch, 4 * max(steps)
    assert (wide - narrow) // 4 >= logits + draws + state + masked_draw
