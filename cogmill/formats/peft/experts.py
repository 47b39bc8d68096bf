"""LoRA on experts that transformers holds as one 3-D parameter, under the names that it would have on each expert.

PEFT wraps the experts' module once for each of its `target_parameters`, so a key does not say which one it is for. The
shapes do. With E experts of rank r, `lora_A` is [E * r, inputs], by expert, and `lora_B` is [outputs, r * E], by rank.
Releases before 0.19.1 took the inputs of many models for their outputs, which makes each of the two the other.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from cogmill.formats.config.model import ModelConfig, in_layer, text_only
from cogmill.formats.tensors import Tensors

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>(?:\w+\.){0,8}layers\.(?P<layer>\d{1,6})\.(?:\w+\.)?experts)"
    r"(?:\.base_layer)*\.lora_A(?:\.[\w-]+)?\.weight"
)
_SETTLED_IN = (0, 19, 1)


class Origin(NamedTuple):
    """Where the update of an expert's module came from."""

    parameter: str  # the name that PEFT matched its patterns against
    repeats_a: bool  # an up projection has the `a` of its gate


class _Update(NamedTuple):
    """To one parameter of a layer's experts."""

    a: str  # the names of its tensors
    b: str
    parameter: str
    layer: int
    modules: tuple[str, ...]  # that the parameter holds, with a place for the expert's number
    swapped: bool | None  # None where the parameter is square


def unstack(tensors: Tensors, config: ModelConfig, peft_version: str) -> dict[str, Origin]:
    """Put each expert's tensors in the place of the stacked ones, and say where each module's came from."""
    names, mixture = config.architecture.modules.experts, config.mixture
    keys = [key for name in filter(text_only, tensors) if (key := _KEY.fullmatch(name))]
    if not keys or names is None or mixture is None:
        return {}
    updates = [_identified(tensors, key, config) for key in keys]
    swapped, origins = _are_swapped(tensors, updates, peft_version), {}
    # Modules are read expert by expert, so a layer's four tensors are each read once.
    whole = lru_cache(4)(partial(_by_expert, experts=mixture.experts))

    for update in updates:
        a, b, count = tensors[update.a], tensors[update.b], len(update.modules)
        rank, stored_a, stored_b = a.shape[0] // mixture.experts, partial(whole, a.read, 0), partial(whole, b.read, 1)
        if swapped:
            stored_a, stored_b, inputs, outputs = stored_b, stored_a, b.shape[0], a.shape[1] // count
        else:
            inputs, outputs = a.shape[1], b.shape[0] // count
        own_a, own_b = {}, {}
        for part, template in enumerate(update.modules):
            rows = slice(part, None, count) if names.interleaved else slice(part * outputs, (part + 1) * outputs)
            for expert in range(mixture.experts):
                module = in_layer(update.layer, template.format(expert))
                origins[module] = Origin(update.parameter, repeats_a=part > 0)
                read_a, read_b = partial(_read_a, stored_a, expert), partial(_read_b, stored_b, expert, rows)
                own_a[f"{module}.lora_A.weight"] = replace(a, shape=(rank, inputs), read=read_a, read_row=None)
                own_b[f"{module}.lora_B.weight"] = replace(b, shape=(outputs, rank), read=read_b, read_row=None)
        tensors.replace(update.a, own_a)
        tensors.replace(update.b, own_b)
    return origins


def _identified(tensors: Tensors, key: re.Match[str], config: ModelConfig) -> _Update:
    names, mixture = config.architecture.modules.experts, config.mixture
    assert names is not None and mixture is not None
    a, b, layer = key[0], key[0].replace(".lora_A.", ".lora_B."), int(key["layer"])
    if b not in tensors:
        raise tensors.fault(a, "comes without both lora_A and lora_B")
    parameters = {
        "gate_up_proj": (names.mlp[:2], config.hidden, 2 * mixture.inner),
        "down_proj": (names.mlp[2:], mixture.inner, config.hidden),
    }
    match tensors[a].shape, tensors[b].shape:
        case (ranks, a_side), (b_side, same) if ranks == same and ranks % mixture.experts == 0:
            for name, (modules, inputs, outputs) in parameters.items():
                if config.has_experts(layer) and (a_side, b_side) in ((inputs, outputs), (outputs, inputs)):
                    swapped = None if inputs == outputs else a_side != inputs
                    return _Update(a, b, f"{key['module']}.{name}", layer, modules, swapped)
    raise tensors.fault(
        a,
        f"and its lora_B have the shapes {list(tensors[a].shape)} and {list(tensors[b].shape)}, which fit no parameter "
        "of this layer's experts. Was the adapter trained on another base?",
    )


def _are_swapped(tensors: Tensors, updates: list[_Update], peft_version: str) -> bool:
    """One release wrote them all, so any that is not square tells for the others."""
    known = {update.swapped: update for update in updates if update.swapped is not None}
    if len(known) > 1:
        raise tensors.fault(known[True].a, f"takes inputs for outputs, and {known[False].a} does not")
    if not known and tuple(map(int, re.findall(r"\d{1,6}", peft_version)[:3])) < _SETTLED_IN:
        raise tensors.fault(
            updates[0].a,
            "is for a square parameter, which PEFT before 0.19.1 laid out in two ways, and adapter_config.json has no "
            "later peft_version; train it with a later release",
        )
    return True in known


def _by_expert(read: Callable[[], Tensor], axis: int, experts: int) -> Tensor:
    """[experts, rank, width] from a tensor that has the experts' ranks on that axis."""
    stored = read()
    if axis == 0:
        return stored.reshape(experts, -1, stored.shape[1])
    return stored.reshape(len(stored), -1, experts).permute(2, 1, 0).contiguous()


def _read_a(whole: Callable[[], Tensor], expert: int) -> Tensor:
    return whole()[expert]


def _read_b(whole: Callable[[], Tensor], expert: int, rows: slice) -> Tensor:
    return whole()[expert].T[rows]
