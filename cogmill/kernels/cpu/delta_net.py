"""The gated delta net, between its products."""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.delta_net import UNIT_EPS, DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.layout import Permutation


def delta_net(
    planes: Tensor,
    gates: Tensor,
    rule: DeltaRule,
    rows: DeltaRows,
    state: DeltaState,
    permutation: Permutation | None,
    dtype: torch.dtype,
) -> Tensor:
    shape, (count, columns) = rule.shape, library.only_plane(planes)
    values = shape.value_heads * shape.value_dim
    scatter, width = (None, values) if permutation is None else (permutation.scatter, permutation.width)
    prepared, read, x = (planes.new_empty(count, size) for size in (state.prepared.shape[2], values, width))
    common: dict[str, Tensor | int] = {
        "prepared": prepared, "slots": rows.slots, "positions": rows.positions, "rows": count, "ring": state.ring,
        "key_heads": shape.key_heads, "value_heads": shape.value_heads, "key_dim": shape.key_dim,
        "value_dim": shape.value_dim,
    }  # fmt: skip
    library.call(
        "delta_convolve", y=planes, gates=gates, weight=rule.convolution, rate=rule.rate, shift=rule.shift,
        input_ring=state.inputs, columns=columns, gate_columns=library.only_plane(gates)[1], a_column=rule.a_column,
        taps=shape.taps, unit_eps=UNIT_EPS, **common,
    )  # fmt: skip
    library.call(
        "delta_scan", prepared_ring=state.prepared, matrices=state.matrices, lengths=state.lengths, depths=rows.depths,
        read=read, **common,
    )  # fmt: skip
    library.call(
        "delta_finish", y=planes, read=read, norm_weight=rule.norm_weight, scatter=scatter, depths=rows.depths,
        input_ring=state.inputs, prepared_ring=state.prepared, lengths=state.lengths, out=x, columns=columns,
        z_column=rule.z_column, width=width, eps=float(rule.eps), **common,
    )  # fmt: skip
    return x
