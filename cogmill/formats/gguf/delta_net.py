"""The tensors of a gated delta net, which llama.cpp names as it does Mamba's."""

import torch
from torch import Tensor

from cogmill.formats.config.mixers import DeltaNetConfig
from cogmill.formats.gguf.parts import Part, ShapeError, reordered, stacked


def delta_net_parts(name: str, stored: tuple[int, ...], shape: DeltaNetConfig, *, cycles: bool) -> list[Part] | None:
    """`name` is what follows the layer's number. With `cycles`, the value heads take their key heads in turn."""
    modules, keys = shape.modules, 2 * shape.key_heads * shape.key_dim
    heads, values = _value_order(shape, 1, cycles), _value_order(shape, shape.value_dim, cycles)
    channels = torch.cat([torch.arange(keys), keys + values])
    qkv, z, b, a = (f"{module}.weight" for module in (*modules.qkv_and_z, *modules.b_and_a))
    # Each stored tensor holds these, one after another, with their rows in these orders.
    contents = {
        "attn_qkv.weight": {qkv: channels},
        "attn_gate.weight": {z: values},
        "attn_qkv_gate.weight": {qkv: channels, z: values},
        "ssm_beta.weight": {b: heads},
        "ssm_alpha.weight": {a: heads},
        "ssm_beta_alpha.weight": {b: heads, a: heads},
        "ssm_conv1d.weight": {modules.convolution: channels},
        "ssm_a": {modules.log_rate: heads},
        "ssm_dt.bias": {modules.shift: heads},
    }
    if orders := contents.get(name):
        parts = stacked(list(orders), [len(order) for order in orders.values()], stored[0])
        parts = [reordered(part, orders[part.name]) for part in parts]
        if name == "ssm_conv1d.weight":
            return [parts[0]._replace(shape=(stored[0], 1, *stored[1:]))]
        if name == "ssm_a":
            return [parts[0]._replace(restore=lambda negated_rate: (-negated_rate).log())]
        return parts
    if name == "ssm_out.weight":
        if stored[-1] != len(values):
            raise ShapeError(f"{len(values)} columns")
        is_moved = cycles and shape.group > 1
        return [Part(f"{modules.out}.weight", inputs=values if is_moved else None)]
    unchanged = {"ssm_norm.weight": modules.norm_weight}
    for stem, module in zip(("ssm_in", "ssm_ba"), modules.fused, strict=False):
        unchanged[f"{stem}.weight"] = f"{module}.weight"
    return [Part(unchanged[name])] if name in unchanged else None


def _value_order(shape: DeltaNetConfig, size: int, cycles: bool) -> Tensor:
    """The stored place of each of ours, where every value head has `size` of them."""
    places = torch.arange(shape.value_heads * size)
    return places.view(shape.group, shape.key_heads, size).transpose(0, 1).flatten() if cycles else places
