"""The gated delta net, between its products. kernels/delta_net.py explains the state."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.kernels.delta_net import UNIT_EPS, DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.reference.common import narrow, total


def delta_net(
    planes: Tensor,
    gates: Tensor,
    rule: DeltaRule,
    rows: DeltaRows,
    state: DeltaState,
    permutation: Permutation | None,
    dtype: torch.dtype,
) -> Tensor:
    shape, y, gates = rule.shape, total(planes), total(gates)
    slots, positions, depths = rows.slots.tolist(), rows.positions.tolist(), rows.depths.tolist()
    out = y.new_zeros(len(y), shape.value_heads * shape.value_dim)
    for slot, group in groupby(range(len(y)), slots.__getitem__):
        if slot < 0:
            continue
        own = list(group)
        matrix = _matrix_before(positions[own[0]], slot, rule, state)
        for row in own:
            position = positions[row]
            prepared = _prepare(y[row, : shape.channels], gates[row], position, state.inputs[slot], rule)
            matrix, read = _step(matrix, prepared, rule)
            state.inputs[slot, position % state.ring] = y[row, : shape.channels]
            state.prepared[slot, position % state.ring] = prepared
            if depths[row] == 0:
                state.matrices[slot], state.lengths[slot] = matrix, position + 1
            normalized = torch.rms_norm(read, (shape.value_dim,), None, rule.eps) * rule.norm_weight
            out[row] = normalized.flatten() * functional.silu(y[row, rule.z_column : rule.z_column + out.shape[1]])
    return narrow(permuted(out, permutation), dtype)


def _matrix_before(position: int, slot: int, rule: DeltaRule, state: DeltaState) -> Tensor:
    """The stored one, with the drafts that were accepted since."""
    if position == 0:
        return torch.zeros_like(state.matrices[slot])
    matrix = state.matrices[slot]
    for accepted in range(max(int(state.lengths[slot]), position - state.ring), position):
        matrix, _ = _step(matrix, state.prepared[slot, accepted % state.ring], rule)
    return matrix


def _prepare(inputs: Tensor, gates: Tensor, position: int, earlier: Tensor, rule: DeltaRule) -> Tensor:
    shape = rule.shape
    mixed = inputs * rule.convolution[-1]
    for lag in range(1, min(shape.taps, position + 1)):
        mixed = mixed + earlier[(position - lag) % len(earlier)] * rule.convolution[-1 - lag]
    queries_and_keys, values = functional.silu(mixed).tensor_split([2 * shape.key_heads * shape.key_dim])
    heads = queries_and_keys.view(-1, shape.key_dim)
    queries, keys = (heads * (heads.square().sum(1, keepdim=True) + UNIT_EPS).rsqrt()).view(2, -1)
    a, b = gates[rule.a_column : rule.a_column + shape.value_heads], gates[: shape.value_heads]
    decays = (-rule.rate * functional.softplus(a + rule.shift)).exp()
    return torch.cat([queries * shape.key_dim**-0.5, keys, values, decays, b.sigmoid()])


def _step(matrix: Tensor, prepared: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """The matrix after a token, and what the token's queries read from it."""
    shape = rule.shape
    keys_width, heads = shape.key_heads * shape.key_dim, shape.value_heads
    *queries_and_keys, values, decays, strengths = prepared.split(
        [keys_width, keys_width, heads * shape.value_dim, heads, heads]
    )
    queries, keys = (x.view(-1, 1, shape.key_dim).repeat_interleave(shape.group, 0) for x in queries_and_keys)
    matrix = matrix * decays[:, None, None]
    change = (values.view(heads, -1) - (matrix * keys).sum(2)) * strengths[:, None]
    matrix = matrix + change[:, :, None] * keys
    return matrix, (matrix * queries).sum(2)
