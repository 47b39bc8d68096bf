"""AWQ, AutoRound, compressed-tensors and FP8, against what their own libraries make of the same files."""

import json
import random
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import pocket
from support.pocket import ANSWERS, FIXTURES, GREEDY, POCKET

from cogmill import LLM, ModelError
from cogmill.formats.quantized import FP8_UNIT, fp8_values
from cogmill.formats.quantizers import layout_of, quantizer_of, title
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors

LAYERS = FIXTURES / "library-layers"


def layer(name, folder, config=None, **changes):
    """A fixture's tensors and settings. `config` has values by dotted path, and a tensor of None is left out."""
    with safe_open(LAYERS / f"{name}.safetensors", "pt") as file:
        content = json.loads(file.metadata()["quantization_config"])
    for path, value in (config or {}).items():
        *parents, key = path.replace("group.", "config_groups.group_0.").split(".")
        section = content
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    (folder / "config.json").write_text(json.dumps({"quantization_config": content}))
    tensors = load_file(LAYERS / f"{name}.safetensors") | {f"m.{key}": value for key, value in changes.items()}
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "layer.safetensors")
    return Tensors([folder / "layer.safetensors"]), read_settings(folder)


def read(tensors, settings, device="cpu"):
    outputs, inputs = tensors["expected"].shape
    return quantizer_of(tensors, "m").read(tensors, "m", inputs, outputs, settings, torch.device(device))


@pytest.mark.parametrize("name", sorted(path.stem for path in LAYERS.iterdir()))
def test_a_matrix_dequantizes_as_its_library_does(tmp_path, name, device):
    tensors, settings = layer(name, tmp_path)
    matrix, want = read(tensors, settings, device), tensors.read("expected")
    if name.startswith("transformers"):  # its float32 scales are rounded to float16, which may move a last bit
        torch.testing.assert_close(matrix.dequantize().cpu(), want, rtol=2**-10, atol=2**-24)
    else:
        assert torch.equal(matrix.dequantize().cpu(), want)
    assert (matrix.scales < 0).any() == (name.startswith("autoround") and name.endswith("sym"))
    outline = quantizer_of(tensors, "m").check_indices(tensors, "m", *want.shape[::-1], settings)
    assert (outline.groups, outline.widest, outline.fp8) == (len(matrix.sizes), matrix.bits[0], "fp8" in name)


def test_every_fp8_code_has_pytorchs_value():
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    assert torch.equal(fp8_values(codes).float() * FP8_UNIT, codes.view(torch.float8_e4m3fn).float())


@pytest.fixture(scope="module", params=pocket.MORE_FORMATS)
def loaded(request, device):
    with pocket.load(request.param, device=device) as llm:
        yield request.param, llm


@pytest.mark.parametrize("lora", [None, "lora-pirate"])
def test_logits_and_answers(loaded, lora):
    ids, want = pocket.expected(loaded[0], lora)
    assert pocket.error(loaded[1].logits(ids, lora), want) < 0.01
    for prompt, answers in ANSWERS.items():
        if text := answers.get(lora or "base"):
            assert loaded[1].generate(prompt, **GREEDY, lora=lora).text == text


AWQ, ROUND, PACKED, BLOCKS = "awq-g32", "autoround-auto_gptq-4bit-sym", "ct-4bit-asym-g48", "transformers-fp8-block"
EARLY = "autoround-0.3-exllamav2"
TITLES = {
    EARLY: "GPTQ (AutoRound)",
    AWQ: "AWQ",
    ROUND: "GPTQ (AutoRound)",
    "autoround-auto_awq-4bit": "AWQ (AutoRound)",
    PACKED: "compressed-tensors",
    "ct-fp8-block": "FP8 (compressed-tensors)",
    BLOCKS: "FP8",
}


@pytest.mark.parametrize("name", TITLES)
def test_a_format_is_known_by_its_name(tmp_path, name):
    tensors, settings = layer(name, tmp_path)
    assert title(layout_of(tensors), settings) == TITLES[name]


@pytest.mark.parametrize(
    ("name", "config", "changes"),
    [
        (AWQ, {"quant_method": None, "w_bit": 4, "bits": None, "q_group_size": 32, "group_size": None}, {}),
        (AWQ, {"version": None, "format": "gemm", "backend": "autoawq", "modules_to_not_convert": ["gate"]}, {}),
        (ROUND, {"packing_format": None, "act_bits": 16, "data_type": "int"}, {}),
        (ROUND, {"packing_format": "auto_round:gptq", "extra_config.gate": {"bits": 16, "data_type": "fp"}}, {}),
        (ROUND, {"bits": 8, "group_size": 128, "extra_config.m": {"bits": 4, "group_size": 64}}, {}),
        ("autoround-auto_awq-4bit", {"packing_format": "auto_round:awq"}, {}),
        (EARLY, {"backend": "auto_round:tritonv2"}, {}),
        (EARLY, {"quant_method": "auto-round"}, {}),
        (EARLY, {"packing_format": "auto_round", "backend": "auto"}, {}),
        *(("autoround-0.4.7-gptq-sym", {"backend": name}, {}) for name in (None, "auto_gptq", "gptq:exllamav2")),
        ("autoround-0.4.7-awq", {"backend": "auto_round:auto_awq"}, {}),
        (PACKED, {"format": "mixed-precision", "config_groups.b": {"weights": {"type": "float", "num_bits": 8}}}, {}),
        (PACKED, {"group.weights.actorder": "weight"}, {"weight_g_idx": torch.full((96,), -1)}),
        ("ct-fp8-tensor", {"group.input_activations": {"dynamic": False}}, {"input_scale": torch.ones(1)}),
        (BLOCKS, {"activation_scheme": "static", "fmt": "e4m3"}, {"activation_scale": torch.ones(())}),
    ],
)
def test_other_spellings_give_the_same_matrix(tmp_path, name, config, changes):
    want = read(*layer(name, tmp_path)).dequantize()
    tensors, settings = layer(name, tmp_path, config, **changes)
    assert torch.equal(read(tensors, settings).dequantize(), want)
    assert set(changes) <= set(quantizer_of(tensors, "m").SUFFIXES)


REFUSED_SETTINGS = {
    AWQ: [
        ("bits", 8),
        ("zero_point", False),
        ("backend", "llm-awq"),
        *(("version", version) for version in ("gemv", "GEMV_fast", "marlin")),
        ("format", "gemv"),
        ("quant_method", "hqq"),
    ],
    ROUND: [
        ("packing_format", "auto_round:llm_compressor"),
        ("data_type", "mx_fp"),
        ("act_bits", 8),
        ("bits", 5),
        ("rotation_config", {"size": 32}),
        ("spinquant_config", {"r1": True}),
        ("extra_config.m.data_type", "nv_fp"),
        ("extra_config.m.act_bits", 4),
    ],
    EARLY: [("backend", "auto_round:qbits_zp"), ("backend", "itrex"), ("act_bits", 8)],
    PACKED: [
        *((key, {"a": 1}) for key in ("transform_config", "sparsity_config", "moe_sparsity_config")),
        *(("format", name) for name in ("marlin-24", "sparse-24-bitmask", "mxfp8-quantized")),
        ("quantization_status", "calibration"),
        ("group.format", "mxfp6-pack-quantized"),
        ("group.output_activations", {"num_bits": 8}),
        ("group.weights.strategy", "tensor_group"),
        ("group.weights.type", "float"),
        *(("group.weights.num_bits", bits) for bits in (3, 5, 6, 7)),
    ],
    "ct-fp8-tensor": [("group.weights.type", "complex"), ("group.weights.num_bits", 4)],
    BLOCKS: [
        ("scale_fmt", "ue8m0"),
        ("fmt", "e5m2"),
        ("modules_to_convert", ["embed_tokens"]),
        *(("weight_block_size", size) for size in ([0, 128], 128, [128])),
    ],
}


@pytest.mark.parametrize(
    ("name", "path", "value"), [(name, *case) for name, cases in REFUSED_SETTINGS.items() for case in cases], ids=str
)
def test_settings_that_would_be_misread_are_refused_by_name(tmp_path, name, path, value):
    with pytest.raises(ModelError) as refusal:
        layer(name, tmp_path, {path: value})
    key = path.replace("group.", "config_groups.group_0.")
    assert f"{tmp_path / 'config.json'}: {key}={value!r} is not supported" in str(refusal.value)


def paths(section, prefix=""):
    for key, value in section.items():
        yield from [prefix + key, *(paths(value, f"{prefix}{key}.") if isinstance(value, dict) else ())]


@pytest.mark.parametrize("name", TITLES)
def test_junk_in_a_config_changes_no_weight_or_is_refused(tmp_path, name):
    want, refused, rng = read(*layer(name, tmp_path)).dequantize(), 0, random.Random(name)
    for path in list(paths(json.loads((tmp_path / "config.json").read_text())["quantization_config"])):
        for junk in rng.sample([-1, 3, 2**70, 1.5, True, "x", "\ud800", [1], ["a", "b"], {"a": 1}, [{}]], 4):
            try:
                assert torch.equal(read(*layer(name, tmp_path, {path: junk})).dequantize(), want), (path, junk)
            except ModelError as error:
                refused += 1
                assert str(tmp_path) in str(error)
    assert refused


def fp8(code):
    return torch.full((32, 128), code, dtype=torch.uint8).view(torch.float8_e4m3fn)


REFUSED_TENSORS = {
    "laid out as in AWQ, but the quantization config says otherwise": (ROUND, {}, "autoround-auto_awq-4bit"),
    "laid out as in GPTQ, but the quantization config says AWQ": (ROUND, {"packing_format": "auto_round:awq"}, {}),
    "qzeros has the shape": (AWQ, {}, {"qzeros": torch.zeros(3, 40).int()}),
    "has no weight_zero_point, but the config says symmetric=false": (PACKED, {}, {"weight_zero_point": None}),
    r"weight_shape is \[21, 95\]": (PACKED, {}, {"weight_shape": torch.tensor([21, 95])}),
    "has 9 columns, which is not 2, 4 or 8 bits": (PACKED, {}, {"weight_packed": torch.zeros(21, 9).int()}),
    "weight_g_idx should use each of the groups 0 to 1": (PACKED, {}, {"weight_g_idx": torch.arange(96)}),
    "weight has the type int8": (BLOCKS, {}, {"weight": torch.zeros(32, 64, dtype=torch.int8)}),
    "weight has the type float8_e5m2": (BLOCKS, {}, {"weight": fp8(1).view(torch.float8_e5m2)}),
    "weight holds NaN": (BLOCKS, {}, {"weight": fp8(0xFF)}),
    "should have either a weight_scale or a weight_scale_inv": (BLOCKS, {}, {"weight_scale_inv": None}),
    "weight_scale_inv has the type uint8": (BLOCKS, {}, {"weight_scale_inv": torch.ones(2, 4, dtype=torch.uint8)}),
    "gives weights that are not finite": (BLOCKS, {}, {"weight_scale_inv": torch.full((2, 4), 200.0)}),
    r"has the shape \[2, 4\].* block of 128 by 128": (BLOCKS, {"weight_block_size": [128, 128]}, {}),
}


@pytest.mark.parametrize("message", REFUSED_TENSORS)
def test_tensors_that_would_be_misread_are_refused_by_name(tmp_path, message):
    name, config, changes = REFUSED_TENSORS[message]
    if isinstance(changes, str):  # another fixture's tensors
        changes = {key[2:]: value for key, value in load_file(LAYERS / f"{changes}.safetensors").items()}
    with pytest.raises(ModelError, match=message):
        read(*layer(name, tmp_path, config, **changes))


def test_config_files_that_name_different_quantizers_are_refused(tmp_path):
    (tmp_path / "quantize_config.json").write_bytes((POCKET / "gptq-4bit/quantize_config.json").read_bytes())
    with pytest.raises(ModelError, match=r"says quant_method='awq' but .*quantize_config\.json says .*'gptq'"):
        layer(AWQ, tmp_path)


@pytest.mark.parametrize("name", [PACKED, "ct-fp8-tensor"])
def test_the_first_releases_of_compressed_tensors_wrote_other_settings_for_the_same_weights(tmp_path, name):
    want = read(*layer(name, tmp_path)).dequantize()
    early = {"quantization_status": "frozen", "sparsity_config": {"format": "dense", "global_sparsity": 0.14}}
    assert torch.equal(read(*layer(name, tmp_path, early)).dequantize(), want)


def test_autoround_0_2_named_gptq_in_one_file_and_itself_in_the_other(tmp_path):
    name, own = "autoround-0.4.7-gptq-sym", {"quant_method": "intel/auto-round", "bits": 4, "group_size": 64}
    want = read(*layer(name, tmp_path)).dequantize()
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    assert torch.equal(read(*layer(name, tmp_path, {"quant_method": "gptq", "backend": None})).dequantize(), want)


@pytest.mark.parametrize("block", ["block_sparse_moe", "mlp"])
def test_mixtral_under_the_names_that_llm_compressor_writes(tmp_path, block):
    def whole(tensors):
        del tensors["logits"]
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensors[name].repeat(40, 1)
        return {name.replace("block_sparse_moe", block): tensor for name, tensor in tensors.items()}

    folder = shutil.copytree(FIXTURES / "llm-compressor-mixtral", tmp_path / "model")
    want = load_file(folder / "model.safetensors")["logits"]
    pocket.edit_tensors(folder, whole)
    shutil.copy(POCKET / "fp16/tokenizer.json", folder)
    with LLM(folder, device="cpu") as llm:
        assert pocket.error(llm.logits(list(range(1, 16)))[:, :16], want) < 1e-3
