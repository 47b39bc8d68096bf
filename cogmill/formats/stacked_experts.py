"""Experts that are stored as one 3-D tensor, under the names that they would have one by one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from cogmill.formats.config.model import ModelConfig, in_layer
from cogmill.formats.tensors import TensorInfo, Tensors

# What follows `gate_up_proj` or `down_proj`, and the tensor that each expert gets from it. gpt-oss has the last two,
# which are MXFP4 in the form that compressed-tensors also writes.
_SUFFIXES = {
    "": "weight",
    ".weight": "weight",
    "_scale_inv": "weight_scale_inv",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
}


def unstack(tensors: Tensors, config: ModelConfig) -> None:
    """Put each expert's tensors in the place of the stacked ones. No weights are read."""
    names, mixture = config.architecture.modules.experts, config.mixture
    if names is None or mixture is None:
        return
    for layer in mixture.layers:
        prefix = in_layer(layer, names.mlp[0].partition(".{}")[0])
        # Qwen3-VL's were published with their inputs first, and only their shape says so.
        gate_up = f"{prefix}.gate_up_proj"
        by_shape = gate_up in tensors and tensors[gate_up].shape[1:2] != (2 * mixture.inner,)
        for stacked, modules in (("gate_up_proj", names.mlp[:2]), ("down_proj", names.mlp[2:])):
            for suffix, own in _SUFFIXES.items():
                if (name := f"{prefix}.{stacked}{suffix}") not in tensors:
                    continue
                transposed = (names.interleaved or by_shape) and own in ("weight", "weight_scale_inv")
                parts = _parts(tensors, name, mixture.experts, len(modules), transposed, names.interleaved)
                tensors.replace(
                    name, {f"{in_layer(layer, modules[n].format(e))}.{own}": part for (e, n), part in parts.items()}
                )


def _parts(
    tensors: Tensors, name: str, experts: int, count: int, transposed: bool, interleaved: bool
) -> dict[tuple[int, int], TensorInfo]:
    """By expert, and by which of the `count` projections in the tensor it is."""
    whole = tensors[name]
    shape = whole.shape[:0:-1] if transposed else whole.shape[1:]
    if whole.shape[:1] != (experts,) or not 1 <= len(shape) <= 3 or shape[0] % count or whole.read_row is None:
        raise tensors.fault(name, f"has the shape {list(whole.shape)}, which is not that of {experts} experts")
    outputs, read_row = shape[0] // count, whole.read_row
    own = (outputs, shape[1] * shape[2]) if len(shape) == 3 else (outputs, *shape[1:])  # blocks of bytes become one row
    rows = [slice(n, None, count) if interleaved else slice(n * outputs, (n + 1) * outputs) for n in range(count)]
    return {
        (e, n): replace(whole, shape=own, read=partial(_read, read_row, e, transposed, rows[n], own), read_row=None)
        for e in range(experts)
        for n in range(count)
    }


def _read(
    read_row: Callable[[int], Tensor], expert: int, transposed: bool, rows: slice, shape: tuple[int, ...]
) -> Tensor:
    both = read_row(expert)
    return (both.T if transposed else both)[rows].reshape(shape).contiguous()
