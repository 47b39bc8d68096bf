"""Whole models that bitsandbytes, compressed-tensors and ModelOpt wrote, against transformers on their own weights."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from support import pocket, small_models
from support.small_models import LIBRARY, LIBRARY_IDS

from cogmill import LLM, ModelError
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.quantizers import bitsandbytes, title

TITLES = {
    "bnb-nf4-nested": "NF4 (bitsandbytes)",
    "bnb-nf4-in-bfloat16": "NF4 (bitsandbytes)",
    "bnb-fp4": "FP4 (bitsandbytes)",
    "bnb-fp4-nested": "FP4 (bitsandbytes)",
    "ct-nvfp4": "NVFP4 (compressed-tensors)",
    "ct-nvfp4-and-fp8": "NVFP4 (compressed-tensors)",
    "ct-mxfp4": "MXFP4 (compressed-tensors)",
    "ct-w8a8-fp8-cache": "INT8 (compressed-tensors)",
    "modelopt-nvfp4-fp8-cache": "NVFP4 (ModelOpt)",
}
NESTED, NVFP4, MODELOPT, INT8 = "bnb-nf4-nested", "ct-nvfp4", "modelopt-nvfp4-fp8-cache", "ct-w8a8-fp8-cache"
MODULE = "model.layers.0.mlp.down_proj"
CPU = torch.device("cpu")


def opened(folder):
    return open_checkpoint(folder, [folder / "model.safetensors"])


def edited(name, folder, **changes):
    """A copy in which MODULE's tensors are changed by a function, replaced, or with None left out."""

    def change(tensors):
        for suffix, value in changes.items():
            old = tensors.pop(f"{MODULE}.{suffix}", None)
            if value is not None:
                tensors[f"{MODULE}.{suffix}"] = value(old) if callable(value) else value

    pocket.edit_tensors(folder := small_models.from_library(name, folder), change)
    return folder


@pytest.mark.parametrize("name", TITLES)
def test_logits_with_and_without_an_adapter(tmp_path, name, device):
    want = load_file(LIBRARY / f"{name}.safetensors")
    with LLM(small_models.from_library(name, tmp_path), loras={"lora": LIBRARY / "lora"}, device=device) as llm:
        assert pocket.error(llm.logits(LIBRARY_IDS), want["base"]) < 0.005
        assert pocket.error(llm.logits(LIBRARY_IDS, "lora"), want["lora"]) < 0.005
    assert pocket.error(want["lora"], want["base"]) > 0.1


@pytest.mark.parametrize("name", TITLES)
def test_a_format_is_known_from_its_headers(name):
    checkpoint = opened(LIBRARY / name)
    assert title(checkpoint.layout, checkpoint.settings) == TITLES[name]
    assert checkpoint.outlines[MODULE].bits == (8 if name == INT8 else 4)


def test_modelopt_once_kept_its_settings_in_a_file_of_its_own(tmp_path):
    pocket.edit_json((folder := edited(MODELOPT, tmp_path)) / "config.json", drop=["quantization_config"])
    want = opened(LIBRARY / MODELOPT).matrix(MODULE, CPU).dequantize()
    assert torch.equal(opened(folder).matrix(MODULE, CPU).dequantize(), want)


@pytest.mark.parametrize("shape", [(), (1,), (128,), (128, 1), (128, 3)], ids=str)
def test_int8_with_zero_points_and_scales_of_any_reach(tmp_path, shape):
    scales, zeros = (torch.rand(shape) / 100 + 0.01).half(), torch.randint(-128, 128, shape, dtype=torch.int8)
    checkpoint = opened(edited(INT8, tmp_path, weight_scale=scales, weight_zero_point=zeros))
    groups = shape[1] if len(shape) == 2 else 1
    codes = checkpoint.tensors.read(f"{MODULE}.weight").view(128, groups, -1).half()
    want = (codes - zeros.reshape(-1, groups, 1)) * scales.reshape(-1, groups, 1)
    assert torch.equal(checkpoint.matrix(MODULE, CPU).dequantize(), want.flatten(1))


def test_bitsandbytes_blocks_that_no_group_can_follow_are_widened(tmp_path):
    """The same stream of weights, as a matrix of 24 inputs."""
    checkpoint = opened(edited(NESTED, tmp_path, **state(shape=[512, 24])))
    matrix = bitsandbytes.read(checkpoint.tensors, MODULE, 24, 512, checkpoint.settings, CPU)
    assert torch.equal(matrix.flatten(), opened(LIBRARY / NESTED).matrix(MODULE, CPU).dequantize().flatten())
    assert bitsandbytes.check(checkpoint.tensors, MODULE, 24, 512).bits == 16


def state(**changes):
    def change(old):
        return torch.tensor(list(json.dumps(json.loads(bytes(old.tolist())) | changes).encode()), dtype=torch.uint8)

    return {STATE: change}


STATE = "weight.quant_state.bitsandbytes__nf4"
NAN = torch.full((128, 6), 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)
REFUSED = {
    r"gives the shape \[96, 128\]": (NESTED, state(shape=[96, 128])),
    "gives blocksize=128": (NESTED, state(blocksize=128)),
    "nested_blocksize=64": (NESTED, state(nested_blocksize=64)),
    "should have a nested_offset": (NESTED, state(nested_offset=None)),
    "should hold a JSON object": (NESTED, {STATE: lambda old: old[:-3]}),
    "should have one short weight.quant_state": (NESTED, {STATE: None}),
    "quant_map should hold values from -1 to 1": (NESTED, {"weight.quant_map": torch.full((16,), torch.nan)}),
    "has 100 scales, which no block size gives": (NESTED, {"weight.absmax": lambda old: old[:100]}),
    "absmax has scales that give weights which are not finite": (NESTED, {"weight.nested_absmax": torch.tensor([1e9])}),
    "SCB is a bitsandbytes 8-bit tensor": (NESTED, {"SCB": torch.ones(1)}),
    "weight_global_scale is 0.0, and should be": (NVFP4, {"weight_global_scale": torch.zeros(1)}),
    r"weight_global_scale has the shape \[2\]": (NVFP4, {"weight_global_scale": torch.ones(2)}),
    "weight_scale_2 contradicts": (NVFP4, {"weight_scale_2": torch.ones(())}),
    "weight_packed has the type uint8": (NVFP4, {"weight_global_scale": None}),
    "weight_scale has scales that give weights which are not finite": (MODELOPT, {"weight_scale": NAN}),
    "pre_quant_scale has no place": (MODELOPT, {"pre_quant_scale": torch.ones(96)}),
    "which are not finite in float16": ("ct-mxfp4", {"weight_scale": lambda old: old * 0 + 255}),
    r"has the shape \[128, 5\]: not one scale": (INT8, {"weight_scale": torch.ones(128, 5)}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_tensors_that_would_be_misread_are_refused_by_name(tmp_path, message):
    name, changes = REFUSED[message]
    with pytest.raises(ModelError, match=message):
        opened(edited(name, tmp_path, **changes)).matrix(MODULE, CPU)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [(NESTED, "load_in_8bit", True), (NESTED, "bnb_4bit_quant_type", "int4"), (MODELOPT, "quant_algo", "W4A16_AWQ")],
)
def test_settings_that_would_be_misread_are_refused_by_name(tmp_path, name, key, value):
    path = edited(name, tmp_path) / "config.json"
    pocket.edit_json(path, quantization_config=json.loads(path.read_text())["quantization_config"] | {key: value})
    with pytest.raises(ModelError, match=f"{key}={value!r} is not supported"):
        opened(path.parent)


@pytest.mark.parametrize("name", [NESTED, NVFP4, MODELOPT, "ct-mxfp4", INT8])
def test_a_tensor_of_another_shape_or_type_is_refused_or_changes_nothing(tmp_path, name):
    checkpoint, rng, refused = opened(LIBRARY / name), random.Random(name), 0
    want = checkpoint.matrix(MODULE, CPU).dequantize()
    suffixes = [key.removeprefix(f"{MODULE}.") for key in checkpoint.tensors if key.startswith(MODULE)]
    damage = [None, lambda old: old[None], lambda old: old.flatten()[:0], lambda old: torch.stack([old, old], -1)]
    damage.append(lambda old: torch.zeros(old.shape, dtype=torch.int64))
    for n in range(15):
        try:
            got = opened(edited(name, tmp_path / str(n), **{rng.choice(suffixes): rng.choice(damage)}))
            assert torch.equal(got.matrix(MODULE, CPU).dequantize(), want)
        except ModelError as error:
            refused += 1
            assert str(tmp_path) in str(error)
    assert refused > 5
