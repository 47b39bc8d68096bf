"""The options of adapter_config.json, against PEFT."""

from concurrent.futures import ThreadPoolExecutor

import peft
import psutil
import pytest
import torch
from peft.tuners.lora import astra, config, corda, loraga
from support import oracle, pocket
from support.pocket import POCKET

from cogmill import LLM, ModelError
from cogmill.formats.peft import pattern_worker, patterns

IDS = pocket.expected("fp16")[0][:24]
PLAIN = ["Gaussian", "eva", "orthogonal", "mica", "nora"]
ENDLESS = "(.*)*x"
CONVERTIBLE = ["pissa", "pissa_niter_2", "olora", "corda", "astra", "lora_ga"]


def initialized(start):
    """A model with such an adapter, after any pass over data that it needs."""
    model, ids = oracle.load(POCKET / "fp16"), torch.tensor([oracle.random_ids(400)])
    extra = {"lora_ga_config": config.LoraGAConfig()} if start == "lora_ga" else {}
    settings = peft.LoraConfig(r=4, target_modules=["down_proj"], init_lora_weights=start, **extra)
    if start == "corda":
        corda.preprocess_corda(model, settings, run_model=lambda: model(ids))
    elif start == "astra":
        astra.preprocess_astra(model, settings, run_model=lambda: model(ids))
    elif start == "lora_ga":
        loraga.preprocess_loraga(model, settings, lambda: model(ids, labels=ids).loss.backward())
    return peft.get_peft_model(model, settings).eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", PLAIN + CONVERTIBLE)
def test_an_initialization_loads_if_it_leaves_the_base_alone_or_was_converted(tmp_path, start):
    torch.manual_seed(0)
    model = initialized(start)
    weight = model.base_model.model.model.layers[0].mlp.down_proj.base_layer.weight
    assert weight.equal(oracle.load(POCKET / "fp16").model.layers[0].mlp.down_proj.weight) == (start in PLAIN)
    model.save_pretrained(tmp_path / "start")
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    want, conversion = oracle.logits(model, IDS), {}
    if start in CONVERTIBLE:
        with pytest.raises(ModelError, match=f"init_lora_weights='{start}' is not supported"):
            pocket.load("fp16", loras={"a": tmp_path / "start"})
        pocket.edit_json(tmp_path / "start/adapter_config.json", init_lora_weights=True)
        conversion = {"path_initial_model_for_weight_conversion": str(tmp_path / "start")}
    model.save_pretrained(tmp_path / "trained", **conversion)
    with LLM(POCKET / "fp16", loras={"a": tmp_path / "trained"}, device="cpu") as llm:
        assert pocket.error(llm.logits(IDS, "a"), want) < 1e-3 < pocket.error(llm.logits(IDS), want)


@pytest.mark.parametrize("key", ["rank_pattern", "alpha_pattern"])
@pytest.mark.parametrize(
    ("pattern", "limits", "fault"),
    [
        (ENDLESS, {"CPU_SECONDS": 0.2}, "takes more than the limit of 0.2 seconds of CPU time"),
        (
            ENDLESS,
            {"CPU_SECONDS": 600, "WALL_SECONDS": 0.2},
            "takes more than the limit of 600 seconds of CPU time, or",
        ),
        ("(?:){999999999}", {}, "takes more than the limit of 256 MiB"),
        ("(", {}, "is not valid"),
        ("a{9999999999}", {}, "is not valid"),
    ],
)
def test_a_pattern_cannot_hang_the_load(tmp_path, monkeypatch, key, pattern, limits, fault):
    for name, limit in limits.items():
        monkeypatch.setattr(patterns, name, limit)
    folder = pocket.copy("lora-pirate", tmp_path)
    pocket.edit_json(folder / "adapter_config.json", **{key: {"q_proj": 8, pattern: 8}})
    with pytest.raises(ModelError) as failure:
        pocket.load("fp16", loras={"a": folder})
    assert f"adapter_config.json: the pattern {pattern!r} {fault}" in str(failure.value)


def test_a_slow_pattern_gives_way_to_other_adapters_and_to_the_engine(tmp_path, monkeypatch):
    def matchers():
        return [child for child in psutil.Process().children() if pattern_worker.__file__ in child.cmdline()]

    monkeypatch.setattr(patterns, "CPU_SECONDS", 60)
    monkeypatch.setattr(patterns, "WALL_SECONDS", 60)
    slow = pocket.copy("lora-pirate", tmp_path)
    pocket.edit_json(slow / "adapter_config.json", rank_pattern={ENDLESS: 8})
    with pocket.load("fp16", loras={}) as llm, ThreadPoolExecutor() as pool:
        refused = pool.submit(llm.add_lora, "slow", slow)
        pocket.eventually(lambda: [child.nice() for child in matchers()] == [19])
        (matcher,) = matchers()
        llm.add_lora("robot", pocket.LORAS["lora-robot"])
        assert not refused.done()
        matcher.kill()
        assert "could not be matched" in str(refused.exception()) and list(llm.loras) == ["robot"]


def test_a_key_is_quoted_short_and_on_one_line(tmp_path):
    folder = pocket.copy("lora-pirate", tmp_path)
    pocket.edit_json(folder / "adapter_config.json", **{"use_x\nerror: forged" + "x" * 10_000: True})
    with pytest.raises(ModelError, match=r"use_x\\nerror: forged.*=True is not supported") as failure:
        pocket.load("fp16", loras={"a": folder})
    assert str(failure.value).isprintable() and len(str(failure.value)) < 500
