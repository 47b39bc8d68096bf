"""The C kernels against their references, and each row alone against the same row in a batch."""

import shutil
from functools import cache

import pytest
import torch
from support import adapters, pocket

from cogmill.kernels.cpu import activation as gate_cpu
from cogmill.kernels.cpu import library
from cogmill.kernels.cpu import lora as lora_cpu
from cogmill.kernels.cpu import norm as norm_cpu
from cogmill.kernels.cpu import rope as rotate_cpu
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads
from cogmill.kernels.reference import activation as gate
from cogmill.kernels.reference import lora, norm
from cogmill.kernels.reference import rope as rotate


@pytest.mark.parametrize("case", adapters.CASES)
def test_add_lora(kernels, case):
    site, rows, formula = adapters.random_pool(*case, 333, [torch.float16, torch.float32, torch.bfloat16])
    x, base = torch.randn(7, 333), torch.randn(1, 7, 384)

    def add(module, n=None):
        own = slice(None) if n is None else slice(n, n + 1)
        return module.add_lora(base[:, own].clone, x[own], site, rows if n is None else adapters.one_row(rows, n))

    for module in (lora, lora_cpu):
        assert pocket.error((add(module) - base)[0], formula(x, base[0])) < 1e-5
    assert torch.equal(add(lora_cpu), torch.cat([add(lora_cpu, n) for n in range(7)], 1))
    assert torch.equal(add(lora_cpu)[:, 1], base[:, 1])


@pytest.mark.parametrize("extras", [False, True])
def test_add_norm(kernels, extras):
    residual, weight = torch.randn(3, 301) * 1e5, torch.rand(3 if extras else 1, 301)
    order = Permutation(torch.randint(301, (320,)).int(), torch.empty(0)) if extras else None
    arguments = torch.randn(1, 3, 320) * 1e4 if extras else None, weight, torch.tensor([2, 0, 1]).int(), 1e9, order
    ours, theirs = residual.clone(), residual.clone()
    got = norm_cpu.add_norm(ours, *arguments, torch.float32)
    assert pocket.error(got, norm.add_norm(theirs, *arguments, torch.float32)) < 1e-6
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("width", [1024, 1001])
def test_gate(kernels, width):
    gates = torch.cat([torch.linspace(-100, 100, 2044), torch.tensor([1e30, -1e4, torch.nan, 0])]).view(2, -1).flip(1)
    planes = torch.cat([gates, torch.randn(2, 1024)], 1)[None]
    got = gate_cpu.gate(planes, width, torch.float32)
    want = gate.gate(planes.double(), width, torch.float64).float()
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("size", "pairs", "extras"), [(64, 32, False), (100, 17, True)])
def test_rotate(kernels, size, pairs, extras, bits):
    heads, slots = Heads(4, 448, 704, None, 0.1), torch.randperm(2 * PAGE)[:70].int()
    if extras:
        heads = Heads(4, 448, 704, torch.rand(2, size), 0.1, torch.randn(2, size))
    arguments = torch.randn(1, 70, 960), heads, torch.randn(70, 2, pairs), slots
    arguments[0][0, 5, 704:] = 0  # heads with no largest channel
    ours, theirs = (KVCache.allocate(2, 2, size, torch.float32, slots.device, bits).blank() for _ in range(2))
    assert pocket.error(rotate_cpu.rotate(*arguments, ours), rotate.rotate(*arguments, theirs)) < 1e-6
    assert pocket.error(ours.scales, theirs.scales) < 1e-6
    # A norm's last bit may tip a code, and with no norm the arithmetic is the same.
    assert (ours.data.int() - theirs.data).abs().max() <= (1 if extras else 0)
    values = arguments[0][0, :, 704 : 704 + 2 * size]
    assert pocket.error(ours.read(slots)[1].flatten(1), values) < 2 ** (1 - bits)


def test_with_no_compiler_the_references_give_the_same_answers(monkeypatch, caplog):
    monkeypatch.setenv("CC", "/no/compiler")
    monkeypatch.setattr(library, "library", cache(library.library.__wrapped__))
    ids, want = pocket.expected("gptq-4bit")
    with pocket.load("gptq-4bit") as llm:
        assert pocket.error(llm.logits(ids), want) < 1e-3
        answer = llm.generate(pocket.HELLO, **pocket.GREEDY, lora="lora-pirate")
    assert answer.text == pocket.ANSWERS[pocket.HELLO]["lora-pirate"] and "need gcc" in caplog.text


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_library_is_built_once_for_each_text_and_a_fault_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    monkeypatch.setattr(library, "_entries", str)
    load = library.library.__wrapped__
    (tmp_path / "answer.c").write_text('#include "value.h"\nint answer(void) { return VALUE; }')
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        built = library._built().stat()
        assert load().answer() == value and library._built().stat().st_mtime_ns == built.st_mtime_ns
    (tmp_path / "value.h").write_text("#error too old")
    assert load() is None and "too old" in caplog.text
