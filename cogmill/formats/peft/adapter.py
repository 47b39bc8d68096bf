"""LoRA adapters as PEFT saves them, checked against the base model's shape from the headers alone."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from cogmill.errors import ModelError, brief
from cogmill.formats.config.keys import Size
from cogmill.formats.config.model import EMBEDDING, HEAD, ModelConfig, is_expert, text_only
from cogmill.formats.files import read_json, validated
from cogmill.formats.peft.experts import unstack
from cogmill.formats.peft.patterns import PatternError, first_matches
from cogmill.formats.tensors import FLOATS, Tensors

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_NAME = r"(?:\.[\w-]+)?"  # a raw state dict keeps the adapter's name, as in `lora_A.default.weight`
_ROLES = {
    "a": rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}",
    "b": rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}",
    "b_bias": rf"lora_B{_NAME}\.bias",
    "magnitude": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    "weight": rf"(?:base_layer\.|token_adapter\.base_layer\.|modules_to_save{_NAME}\.)?weight",
    "bias": rf"(?:base_layer\.|modules_to_save{_NAME}\.)?bias",
    "rows": rf"token_adapter\.trainable_tokens_delta{_NAME}",
    "original": r"original_module\.(?:weight|bias)",  # the base's own tensor, beside a saved replacement
}
_KEY = re.compile(
    r"(?P<prefix>(?:(?:base_model|model|language_model|module|_orig_mod|_fsdp_wrapped_module)\.)*)"  # of wrappers
    r"(?P<module>layers\.\d+(?:\.\w+){1,4}?|embed_tokens|per_layer_model_projection|lm_head|norm)\."
    + f"(?:{'|'.join(f'(?P<{role}>{rest})' for role, rest in _ROLES.items())})"
)
_HARMLESS = {
    *("use_rslora", "use_dora", "megatron_config", "runtime_config"),
    # These only steer the initialization that `init_lora_weights` names, and they stay in a converted adapter.
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
}
_OTHER_MATHS = ("layer_replication", "alora_invocation_tokens", "fan_in_fan_out")
# The others rewrite the base's weights. Converting such an adapter as it is saved turns its value to true.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

Alpha = Annotated[float, Field(strict=True, ge=-1e6, le=1e6)]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    r: Size
    lora_alpha: Alpha
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, Alpha] = {}
    target_parameters: frozenset[str] = frozenset()
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False
    peft_version: str = ""


@dataclass(frozen=True)
class Pair:
    """A module's update, in float32 and natural order: y += (x @ a.T) @ b.T + bias. The scale is in `b` and `bias`."""

    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    bias: Tensor | None = None  # [N]
    magnitude: Tensor | None = None  # [N], for DoRA: the norm that each row of the updated matrix is scaled to
    scale: float = 1.0


class Adapter:
    def __init__(
        self, path: Path, matrices: dict[str, tuple[int, int]], norms: dict[str, int], base: ModelConfig | None = None
    ) -> None:
        """`matrices` gives the base's (inputs, outputs) by module, head included; `norms` gives widths.

        With `base`, tensors are read as `Checkpoint` reads the base's: a fused matrix's under the names of its parts,
        and a norm as what it multiplies by.
        """
        self.folder = path if path.is_dir() else path.parent
        self.tensors, self._config, self._config_path = self._open(path)
        self._trained_as: dict[str, str] = {}  # the names that PEFT matched its patterns against
        self._stacked = unstack(self.tensors, base, self._config.peft_version) if base else {}
        other_names = dict(base.architecture.modules.other_names) if base else {}
        found, unread = self._sort_keys(other_names), base.unread if base else ()
        # By module and then by role, the name of a tensor
        self.keys = {module: own for module, own in found.items() if not f"{module}.".startswith(unread)}
        self._offsets = dict.fromkeys(norms, base.architecture.norm_offset) if base else {}
        fused = {module: parts for module, parts in (base.fused() if base else {}).items() if module in self.keys}
        self._parts = {part: (module, outputs) for module, parts in fused.items() for part, outputs in parts.items()}
        if twice := self._parts.keys() & self.keys.keys():
            raise ModelError(f"{self.tensors.files[0]} changes both {min(twice)} and the fused matrix that holds it")
        self._ranks = self._by_module(self._config.rank_pattern)
        self._alphas = self._by_module(self._config.alpha_pattern)
        hidden, base_vocabulary = matrices[HEAD]
        self.vocabulary = self._tokens() or base_vocabulary
        shapes = matrices | {HEAD: (hidden, self.vocabulary), EMBEDDING: (self.vocabulary, hidden)}
        shapes |= {module: (hidden, sum(map(len, parts.values()))) for module, parts in fused.items()}
        for module, keys in self.keys.items():
            if module in shapes:
                self._check_matrix(module, keys, *shapes[module])
            elif module in norms and "self_attn" not in module and keys.keys() == {"weight"}:
                self._expect(keys["weight"], norms[module])
            else:
                raise self.tensors.fault(
                    next(iter(keys.values())), "belongs to no module that adapters can change here"
                )

    def has(self, module: str, role: str) -> bool:
        return role in self.keys.get(self._stored(module), {})

    def read(self, module: str, role: str) -> Tensor | None:
        if not self.has(module, role):
            return None
        name = self.keys[self._stored(module)][role]
        tensor = self.tensors.read(name).float()
        if not tensor.isfinite().all():
            raise self.tensors.fault(name, "holds values that are not finite")
        if module in self._parts and role != "a":
            return tensor[self._parts[module][1]]
        return tensor + offset if (offset := self._offsets.get(module)) else tensor

    def pair(self, module: str) -> Pair | None:
        a, b, bias = (self.read(module, role) for role in ("a", "b", "b_bias"))
        if a is None or b is None:
            return None
        alpha = self._alphas.get(self._stored(module), self._config.lora_alpha)
        scale = alpha / (math.sqrt(len(a)) if self._config.use_rslora else len(a))
        return Pair(a, b * scale, None if bias is None else bias * scale, self.read(module, "magnitude"), scale)

    def rank(self, module: str) -> int:
        """The rank of a module's update, or 0 if it has no LoRA matrices."""
        return self.tensors[self.keys[self._stored(module)]["a"]].shape[0] if self.has(module, "a") else 0

    def repeats_a(self, module: str) -> bool:
        """Whether the module is an expert's up projection that has the very `a` of its gate."""
        return module in self._stacked and self._stacked[module].repeats_a

    def token_rows(self, module: str) -> list[int]:
        """The rows of the embedding or the head that this module's `rows` tensor replaces."""
        indices = self._config.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((rows for name, rows in indices.items() if module.endswith(name)), [])

    @property
    def saves_tokens(self) -> bool:
        return any(self.has(module, role) for module in (EMBEDDING, HEAD) for role in ("weight", "rows"))

    @property
    def unties_embedding(self) -> bool:
        """Whether a saved embedding is a copy, which a tied head does not follow."""
        return any(EMBEDDING.endswith(name) for name in self._config.modules_to_save) and not self.ties_head

    @property
    def uses_dora(self) -> bool:
        return self._config.use_dora

    @property
    def ties_head(self) -> bool:
        return self._config.ensure_weight_tying

    def _open(self, path: Path) -> tuple[Tensors, AdapterConfig, Path]:
        """The tensors under PEFT's names, their config, and the file that has it."""
        config_path = self.folder / "adapter_config.json"
        return Tensors([_weights_file(path)]), _read_config(config_path), config_path

    def _stored(self, module: str) -> str:
        return self._parts[module][0] if module in self._parts else module

    def _sort_keys(self, other_names: Mapping[str, str]) -> dict[str, dict[str, str]]:
        modules: dict[str, dict[str, str]] = {}
        for name in filter(text_only, self.tensors):  # what it does to images has no effect on text
            if not (key := _KEY.fullmatch(name)) or not (role := key.lastgroup):
                raise self.tensors.fault(name, "is not a LoRA tensor that can be applied")
            if role != "original":
                stored = HEAD if key["module"] == HEAD else f"model.{key['module']}"
                module = ".".join(other_names.get(word, word) for word in stored.split("."))
                keys, own = modules.setdefault(module, {}), key["prefix"].removeprefix("base_model.model.")
                self._trained_as[module] = self._target(own + key["module"] if "language_model" in own else stored)
                first = keys.setdefault(role, name)  # PEFT saves a resized head under two names
                if first != name and not torch.equal(self.tensors.read(first), self.tensors.read(name)):
                    raise self.tensors.fault(name, f"contradicts {first}")
        if not modules:
            raise ModelError(f"{self.tensors.files[0]} holds no adapter tensors for a language model")
        return modules

    def _target(self, module: str) -> str:
        """What PEFT took for its target: the module, or a parameter that holds its weights."""
        if module in self._stacked:
            return self._stacked[module].parameter
        words = [*module.split("."), "weight"]
        is_parameter = any(".".join(words[n:]) in self._config.target_parameters for n in range(len(words)))
        return f"{module}.weight" if is_parameter else module

    def _tokens(self) -> int:
        """The size of the vocabulary that it was trained with, or 0 if no tensor shows it."""
        axes = ((EMBEDDING, "weight", 0), (EMBEDDING, "a", 1), (HEAD, "weight", 0), (HEAD, "b", 0))
        shapes = [(self.tensors[self.keys[m][role]].shape, axis) for m, role, axis in axes if self.has(m, role)]
        return max((shape[axis] for shape, axis in shapes if len(shape) == 2), default=0)

    def _check_matrix(self, module: str, keys: dict[str, str], inputs: int, outputs: int) -> None:
        rank = int(self._ranks.get(module, self._config.r))
        width = outputs if module == EMBEDDING else inputs
        shapes: dict[str, tuple[int, ...]] = {"a": (rank, inputs), "b": (outputs, rank)}
        if module != EMBEDDING:
            shapes |= dict.fromkeys(("b_bias", "bias", "magnitude"), (outputs,))
        if is_expert(module):  # whose own biases are added after their updates
            del shapes["bias"]
        if module in (EMBEDDING, HEAD):
            rows = self.token_rows(module)
            shapes |= {"weight": (self.vocabulary, width), "rows": (len(rows), width)}
            if not all(0 <= row < self.vocabulary for row in rows):
                raise ModelError(f"{self._config_path}: trainable_token_indices should be below {self.vocabulary}")
        for role, name in keys.items():
            if role not in shapes:
                kind = "DoRA on the embedding" if role == "magnitude" else "replacing this tensor"
                raise self.tensors.fault(name, f"cannot be applied: {kind} is not supported")
            self._expect(name, *shapes[role])

        if paired := keys.keys() & {"a", "b", "b_bias", "magnitude"}:
            name = keys[min(paired)]
            if not {"a", "b"} <= paired:
                raise self.tensors.fault(name, "comes without both lora_A and lora_B")
            if ("magnitude" in keys) != self._config.use_dora:
                raise self.tensors.fault(name, f"does not agree with use_dora={self._config.use_dora} in its config")

    def _expect(self, name: str, *shape: int) -> None:
        if (found := self.tensors[name].shape) != shape:
            raise self.tensors.fault(
                name,
                f"has the shape {list(found)}, but this model and the adapter's config call for {list(shape)}. "
                "Was the adapter trained on another base?",
            )
        self.tensors.expect(name, FLOATS, *shape)

    def _by_module(self, values: Mapping[str, float]) -> dict[str, float]:
        try:
            matches = first_matches(list(values), list(set(self._trained_as.values())))
        except PatternError as error:
            pattern, fault = error.args
            raise ModelError(f"{self._config_path}: the pattern {brief(pattern)} {fault}") from None
        return {module: values[matches[name]] for module, name in self._trained_as.items() if name in matches}


def _weights_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in WEIGHT_FILES:
        if (path / name).exists():
            return path / name
    raise ModelError(f"{path} holds neither {' nor '.join(WEIGHT_FILES)}")


def _read_config(path: Path) -> AdapterConfig:
    content = read_json(path)
    for key, value in content.items():
        # PEFT names its variants `use_*` and `*_config`, so this also catches those that come after us.
        variant = key not in _HARMLESS and (key.startswith("use_") or key.endswith("_config") or key in _OTHER_MATHS)
        if (variant and value) or (key == "init_lora_weights" and str(value).lower() not in _PLAIN_STARTS):
            setting = f"{brief(key)[1:-1]}={brief(value)}"
            raise ModelError(f"{path}: {setting} is not supported; save the adapter as plain LoRA or DoRA")
    return validated(AdapterConfig, content, path)
