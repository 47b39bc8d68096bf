"""A model's quantization config, and the settings in it that we refuse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_json

ADVICE = "use GPTQ, AWQ, AutoRound, compressed-tensors, FP8, NVFP4, MXFP4, NF4, EXL2 or GGUF weights"
_FILES = ("quantization_config.json", "quant_config.json", "quantize_config.json")  # the last one wins
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
}
_OTHER_NAMES = {"intel/auto-round": "auto-round"}  # before its release 0.5
# These may share a folder: GPTQ and EXL2 are read alike, and AutoRound 0.2 gave each name in one file.
_COMPATIBLE_METHODS = ({"gptq", "exl2"}, {"gptq", "auto-round"})
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *_FP4_FORMATS)
_MODELOPT_ALGORITHMS = (
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
    *("fp8", "fp8_per_channel_per_token", "mixed_precision"),
)


@dataclass(frozen=True)
class QuantizationConfig:
    """The settings that the tensors cannot tell. Widths and groups are read from their shapes, matrix by matrix."""

    format: str | None = None  # of a `qweight`: `gptq`, `gptq_v2` or AWQ's `gemm`, if the config says
    group_size: int | None = None
    act_order: bool = False
    word_offset: bool = False  # gptqmodel subtracts its ones from the whole word, borrowing between fields
    method: str | None = None  # `quant_method`
    asymmetric: bool = False  # compressed-tensors: every packed matrix has zero points
    blocks: tuple[tuple[int, int], ...] = ()  # FP8: the outputs and inputs that may share a scale
    table: str | None = None  # bitsandbytes: NF4 or FP4, as a name for people


@dataclass(frozen=True)
class _Section:
    """An object in a config file."""

    path: Path
    prefix: str  # the keys that lead to it
    content: dict[str, Any]

    def text(self, key: str) -> str | None:
        return str(self.content[key]).lower() if self.content.get(key) else None

    def refusal(self, key: str, advice: str) -> ModelError:
        return ModelError(f"{self.path}: {self.prefix}{key}={brief(self.content.get(key))} is not supported; {advice}")

    def accept(self, **accepted: tuple[str, ...]) -> None:
        """Refuse each key that is set to anything but one of its values."""
        for key, values in accepted.items():
            if self.text(key) not in (None, *values):
                raise self.refusal(key, f"it should be {' or '.join(values)}" if values else "use a model without it")

    def child(self, key: str) -> "_Section":
        if not isinstance(content := self.content.get(key) or {}, dict):
            raise ModelError(f"{self.path}: {self.prefix}{key} should be an object, not {brief(content)}")
        return _Section(self.path, f"{self.prefix}{brief(key)[1:-1]}.", content)

    def children(self, key: str) -> list["_Section"]:
        parent = self.child(key)
        return [parent.child(name) for name in parent.content]

    def block(self, key: str) -> tuple[tuple[int, int], ...]:
        match self.content.get(key):
            case None:
                return ()
            case [int(height), int(width)] if 0 < height < 2**31 and 0 < width < 2**31:
                return ((height, width),)
        raise self.refusal(key, "it should be two sizes, such as [128, 128]")


def read_settings(folder: Path) -> QuantizationConfig:
    """The quantization config, wherever it is. Layouts that would be misread are refused."""
    whole = _Section(folder / "config.json", "", read_json(folder / "config.json", optional=True))
    sources = [_Section(whole.path, "", whole.child("quantization_config").content)]
    sources += [_Section(folder / name, "", read_json(folder / name, optional=True)) for name in _FILES]
    methods = {method: source.path for source in sources for method in _methods(source)}
    if set(methods) not in _COMPATIBLE_METHODS:
        _agree("the quantizer", {f"quant_method={method!r}": path for method, path in methods.items()})
    method, formats = next(iter(methods), None), dict[str, Path]()
    merged, found = dict[str, Any](), dict[str, Any]()
    for source in (source for source in sources if source.content):
        found |= _READERS[next(iter(_methods(source)), method or "gptq")](source)
        formats |= dict.fromkeys(found.pop("formats", ()), source.path)
        merged |= source.content
    _agree("the zero-point format", formats)
    group_size, meta = merged.get("group_size", merged.get("q_group_size")), merged.get("meta")
    return QuantizationConfig(
        format=next(iter(formats), None),
        group_size=group_size if isinstance(group_size, int) and group_size > 0 else None,
        act_order=merged.get("desc_act") is True,
        word_offset=isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")),
        method=method,
        **found,
    )


def _methods(source: _Section) -> list[str]:
    for key in ("quant_method", "method"):
        if source.text(key) not in (None, *_READERS, *_OTHER_NAMES):
            raise source.refusal(key, ADVICE)
    named = [_OTHER_NAMES.get(method, method) for key in ("quant_method", "method") if (method := source.text(key))]
    return named or (["awq"] if "zero_point" in source.content and "w_bit" in source.content else [])


def _agree(what: str, claims: Mapping[str, Path]) -> None:
    if len(claims) > 1:
        raise ModelError(f"{what} is ambiguous: {' but '.join(f'{path} says {it}' for it, path in claims.items())}")


# Each of these checks one file. It returns fields of `QuantizationConfig`, and the `formats` that the file names.


def _gptq(source: _Section) -> dict[str, Any]:
    formats = ("gptq", "gptq_v2")
    source.accept(
        checkpoint_format=formats, format=formats, pack_dtype=("int32", "torch.int32"), is_marlin_format=(), rotation=()
    )
    return {"formats": [name for key in ("checkpoint_format", "format") if (name := source.text(key))]}


def _awq(source: _Section) -> dict[str, Any]:
    gemm = ("gemm",)
    source.accept(bits=("4",), w_bit=("4",), version=gemm, format=gemm, checkpoint_format=gemm, rotation=())
    if source.content.get("zero_point") is False:
        raise source.refusal("zero_point", "AWQ weights should have zero points")
    if source.text("backend") in ("llm-awq", "llm_awq"):
        raise source.refusal("backend", "use weights that AutoAWQ packed")
    return {"formats": gemm}


def _auto_round(source: _Section) -> dict[str, Any]:
    source.accept(packing_format=tuple(_AUTO_ROUND_PACKINGS), rotation_config=(), spinquant_config=())
    for section in (source, *source.children("extra_config")):
        section.accept(act_bits=("16", "32"))
        if section.text("bits") not in ("16", "32"):  # which leave a module as it was
            section.accept(data_type=("int",), bits=("2", "3", "4", "8"))
    packing = source.text("packing_format")
    return {"formats": [_AUTO_ROUND_PACKINGS[packing] if packing else _format_of_backend(source)]}


def _format_of_backend(source: _Section) -> str:
    """Before 0.5, AutoRound named its packing and a kernel together, as in `auto_round:gptq:exllamav2`."""
    words = set((source.text("backend") or "auto").split(":"))
    if words & {"awq", "auto_awq"}:
        return "gemm"
    if words & {"gptq", "auto_gptq", "auto"}:
        return "gptq"
    if "auto_round" in words and words <= {"auto_round", "exllamav2", "triton", "tritonv2"}:
        return "gptq_v2"
    raise source.refusal("backend", "it should name auto_round's own packing, gptq or awq")


def _compressed_tensors(source: _Section) -> dict[str, Any]:
    source.accept(transform_config=(), moe_sparsity_config=())
    if source.child("sparsity_config").text("format") != "dense":  # which only notes how many weights are zero
        source.accept(sparsity_config=())
    # The first releases saved compressed weights as `frozen`. Any that are not compressed are refused by their type.
    source.accept(format=(*_COMPRESSED_FORMATS, "mixed-precision"), quantization_status=("compressed", "frozen"))
    symmetries, blocks = set(), list[tuple[int, int]]()
    for group in source.children("config_groups"):
        group.accept(format=_COMPRESSED_FORMATS, output_activations=())
        weights, stored = group.child("weights"), group.text("format") or source.text("format")
        is_unnamed, is_float = stored in (None, "mixed-precision"), weights.text("type") == "float"
        if stored in _FP4_FORMATS or (is_unnamed and is_float and weights.text("num_bits") == "4"):
            weights.accept(type=("float",), num_bits=("4",), strategy=("tensor_group", "group"))
        elif stored == "int-quantized" or (stored == "naive-quantized" and weights.text("type") == "int"):
            weights.accept(type=("int",), strategy=("tensor", "channel", "group"))  # a byte each, whatever their width
            symmetries.add(weights.content.get("symmetric") is not False)
        elif stored == "pack-quantized" or (is_unnamed and not is_float):
            # Releases of the library pack the other widths in two ways.
            weights.accept(type=("int",), num_bits=("2", "4", "8"), strategy=("group", "channel"))
            symmetries.add(weights.content.get("symmetric") is not False)
        else:
            weights.accept(type=("float",), num_bits=("8",), strategy=("tensor", "channel", "block"))
            blocks += weights.block("block_structure")
    return {"asymmetric": symmetries == {False}, "blocks": tuple(blocks)}


def _fp8(source: _Section) -> dict[str, Any]:
    source.accept(fmt=("e4m3",), scale_fmt=("float",), modules_to_convert=())
    return {"blocks": source.block("weight_block_size")}


def _bitsandbytes(source: _Section) -> dict[str, Any]:
    source.accept(load_in_8bit=(), bnb_4bit_quant_type=("nf4", "fp4"))
    return {"table": (source.text("bnb_4bit_quant_type") or "fp4").upper()}


def _modelopt(source: _Section) -> dict[str, Any]:
    """Where the config names no algorithm, the others are refused by the tensors that they leave."""
    source.accept(quant_algo=_MODELOPT_ALGORITHMS)
    return {}


_READERS: dict[str, Callable[[_Section], dict[str, Any]]] = {
    "gptq": _gptq,
    "exl2": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
    "mxfp4": lambda _: {},
}
