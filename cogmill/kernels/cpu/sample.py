"""Drawing one token a row."""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.layout import padded
from cogmill.kernels.sampler_state import SamplerState

_GROUP = 64  # as in sample.c


def draw(
    logits: Tensor,
    state: SamplerState,
    seq_ids: Tensor,
    positions: Tensor,
    depths: Tensor | None,
    masks: Tensor | None = None,
) -> Tensor:
    (rows, columns), width = logits.shape, padded(state.bias.shape[1], _GROUP)
    assert logits.dtype == torch.float32 and columns >= state.bias.shape[1]
    tokens = seq_ids.new_empty(rows)
    library.call(
        "draw", logits=logits.contiguous(), columns=columns, float_params=state.float_params,
        int_params=state.int_params, bias=state.bias, min_position=state.min_position, masks=masks,
        mask_words=0 if masks is None else masks.shape[1], scores=logits.new_empty(rows, width),
        spare=logits.new_empty(rows, width), peaks=logits.new_empty(rows, width // _GROUP), tokens=tokens,
        **_history(state, seq_ids, positions, depths),
    )  # fmt: skip
    return tokens


def commit(tokens: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor, depths: Tensor | None) -> None:
    library.call("commit", tokens=tokens, last_token=state.last_token, **_history(state, seq_ids, positions, depths))


def draw_and_commit(logits: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor) -> Tensor:
    tokens = draw(logits, state, seq_ids, positions, None)
    commit(tokens, state, seq_ids, positions, None)
    return tokens


def _history(
    state: SamplerState, seq_ids: Tensor, positions: Tensor, depths: Tensor | None
) -> dict[str, library.Argument]:
    assert seq_ids.dtype == positions.dtype == torch.int32
    return {
        "last_seen": state.last_seen,
        "counts": state.counts,
        "vocabulary": state.counts.shape[1],
        "drafts": state.drafts,
        "draft_columns": state.drafts.shape[1],
        "seq_ids": seq_ids,
        "positions": positions,
        "depths": depths,
        "rows": len(seq_ids),
    }
