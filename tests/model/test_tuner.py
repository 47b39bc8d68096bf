"""The tuner's choices, by a pretend clock."""

import itertools
import random
from dataclasses import replace
from functools import partialmethod

import pytest
import torch
from support import checks, pocket, recorded_graphs
from support.matrices import quantized

from bench.synthetic import Shape, write_adapter, write_model
from cogmill import LLM
from cogmill.cli import tune
from cogmill.kernels import backend, card, variants
from cogmill.kernels.tuning import UNTUNED, Tile, Tuning
from cogmill.model import memory
from cogmill.model.tuning import tuner
from cogmill.model.tuning.testbed import ModelTestbed
from cogmill.model.tuning.tuner import Workload
from cogmill.runtimes import native

H100 = card.Card(132, 227 * 1024, 90)
TRIALS = list(tuner.trials_for(H100, {1: 8, 8: 8, 32: 32}, 3800, (32, 128, 320), (512, 2048), adapter=True))
ONE, FAR, BATCH = Workload(1), Workload(1, context=3800), Workload(32)


class PretendCard:
    def __init__(self, share=lambda tuning, workload: 1, exact=lambda tuning: True, compile_seconds=0):
        self.now, self.share, self.keeps_every_bit, self.compile_seconds = 0.0, share, exact, compile_seconds

    def compile(self, tunings, workloads):
        self.now += self.compile_seconds

    def seconds(self, tuning, workload):
        self.now += 0.1
        return 0.002 * self.share(tuning, workload)

    def tune(self):
        return tuner.search(self, TRIALS, UNTUNED, lambda: self.now, tuner.SECONDS)


def by_stages(shares):
    return lambda tuning, workload: shares.get(tuning.attention_stages, 1) if workload == FAR else 1


@pytest.mark.parametrize(("shares", "stages"), [({2: 0.98}, None), ({2: 0.96}, 2), ({2: 0.9, 3: 0.8}, 3)])
def test_the_fastest_candidate_is_kept_if_it_wins_by_three_percent(shares, stages):
    outcome = PretendCard(by_stages(shares)).tune()
    assert outcome.tuning == Tuning(attention_stages=stages) and outcome.finished
    assert outcome.seconds == ({FAR: (0.002, 0.002 * shares[stages])} if stages else {})


def test_a_candidate_that_changes_a_bit_gives_way_to_the_next():
    outcome = PretendCard(by_stages({2: 0.9, 3: 0.8}), exact=lambda tuning: tuning.attention_stages != 3).tune()
    assert outcome.tuning == Tuning(attention_stages=2)


def test_a_gain_in_one_step_does_not_pay_for_a_loss_in_another():
    def share(tuning, workload):
        return {ONE: 0.8, BATCH: 1.05}.get(workload, 1) if not tuning.dependent_launch else 1

    assert PretendCard(share).tune().tuning == UNTUNED


def test_a_candidate_that_fails_is_passed_over():
    def share(tuning, workload):
        tile = tuning.step_tiles.get(8)
        if tile and tile.stages > 4:
            raise RuntimeError("out of resource: shared memory")
        return 0.9 if tile == Tile(8, 64, 4, 4) else 1

    assert PretendCard(share).tune().tuning == Tuning(step_tiles={8: Tile(8, 64, 4, 4)})


def test_gains_build_on_each_other():
    def share(tuning, workload):
        return (0.9 if tuning.attention_stages == 2 else 1) * (0.9 if tuning.attention_programs == 4 else 1)

    outcome = PretendCard(share).tune()
    assert outcome.tuning == Tuning(attention_stages=2, attention_programs=4)
    assert outcome.seconds[ONE] == pytest.approx((0.002, 0.002 * 0.81))


@pytest.mark.parametrize("seed", range(5))
def test_noise_wins_nothing(seed):
    noise = random.Random(seed)
    assert PretendCard(lambda *_: noise.gauss(1, 0.01)).tune().tuning == UNTUNED


@pytest.mark.parametrize("compile_seconds", [20, 70, 140])
def test_it_stops_within_five_minutes_with_what_it_has(compile_seconds):
    slow = PretendCard(lambda tuning, _: 0.9 if tuning.step_tiles.get(8) else 1, compile_seconds=compile_seconds)
    outcome = slow.tune()
    assert slow.now <= 300 and not outcome.finished and 8 in outcome.tuning.step_tiles


@pytest.fixture
def pretend_card(monkeypatch, tmp_path):
    """Pretend graphs of the references, which are quicker with three stages and, changing bits, with four programs."""
    if torch.cuda.is_available():
        pytest.skip("there is a real card")
    recorded_graphs.install(monkeypatch)
    checks.shorten(monkeypatch)
    checks.forget_verdicts(monkeypatch, tmp_path)
    monkeypatch.setitem(memory.CHUNKS, "cpu", (16, 8))
    monkeypatch.setattr(
        tuner,
        "trials_for",
        lambda *given, of=tuner.trials_for, **rest: [t for n, t in enumerate(of(*given, **rest)) if n in (1, 2, 4)],
    )
    now = [0.0]

    def build(tuning):
        plain = recorded_graphs.capturable_references(torch.device("cpu"), torch.half)

        def tick():
            now[0] += 0.02 if tuning.attention_stages == 3 else 0.03
            now[0] -= 0.01 if tuning.attention_programs == 4 else 0

        def multiply(*given):
            (graph.work.append if (graph := recorded_graphs.Graph.capturing) else lambda work: work())(tick)
            return plain.head.multiply(*given) + (1e-3 if tuning.attention_programs == 4 else 0)

        def attention(*given):
            now[0] += 0.03
            return plain.prefill_attention(*given)

        timed = variants.with_operations(plain, {"head.multiply": multiply, "prefill_attention": attention})
        return replace(timed, tuning=tuning, rebuild=build)

    monkeypatch.setattr(native, "backend_for", lambda *_: build(UNTUNED))
    monkeypatch.setattr(native.NativeRuntime, "tune", partialmethod(native.NativeRuntime.tune, lambda: now[0]))


OPTIONS = {"model": pocket.POCKET / "fp16", "device": "cpu", "max_batch": 2, "speculation": "off", "max_seq_len": 130}


def tuning_at_start(model="fp16", **options):
    with pocket.load(model, max_batch=2, speculation="off", **options) as llm:
        return llm._runtime.runner.forward.backend.tuning


def test_a_result_serves_later_starts_of_that_model_on_that_card(pretend_card, monkeypatch, tmp_path, caplog, capsys):
    tune.run(OPTIONS)
    assert "One stream at context 128: 30.00 ms, now 20.00 ms (50% faster).\n" in capsys.readouterr().out
    assert tuning_at_start() == Tuning(attention_stages=3)
    assert tuning_at_start("gptq-4bit") == tuning_at_start(cache_bits=8) == UNTUNED
    with monkeypatch.context() as patch:
        patch.setattr(card, "HOST", replace(card.HOST, driver=13010))
        assert tuning_at_start() == UNTUNED
    (stored,) = tmp_path.glob("cache/tuning/*.json")
    stored.write_text('{"attention_stages": "thr')
    assert tuning_at_start() == UNTUNED and "default settings" in caplog.text


def test_an_error_leaves_the_defaults(pretend_card, monkeypatch, caplog):
    calls, seconds = itertools.count(), ModelTestbed.seconds
    monkeypatch.setattr(ModelTestbed, "seconds", lambda *given: seconds(*given) if next(calls) < 21 else 1 / 0)
    tune.run(OPTIONS)
    assert tuning_at_start() == UNTUNED and "Tuning failed" in caplog.text


@pytest.mark.gpu
def test_a_tuned_card_gives_the_same_answers(monkeypatch, tmp_path):
    checks.forget_verdicts(monkeypatch, tmp_path)
    monkeypatch.setattr(tuner, "SECONDS", 30)
    monkeypatch.setattr(tuner, "GAIN", -0.01)  # so that something is kept
    model = write_model(tmp_path / "model", Shape(1024, 2048, 2, 8, 2, 4096), "gptq")
    options = {"loras": {"it": write_adapter(tmp_path / "lora", model, 8)}, "max_seq_len": 1024}
    with LLM(model, **options) as llm:
        want = llm.generate([5] * 600, seed=0, lora="it", max_new_tokens=20, logprobs=1)
        assert llm._runtime.tune().tuning != UNTUNED
    with LLM(model, **options) as llm:
        assert llm.generate([5] * 600, seed=0, lora="it", max_new_tokens=20, logprobs=1) == want
        assert not llm.kernel_faults


@pytest.mark.parametrize("setting", [{"step_tiles": {8: Tile(8, 64)}}, {"prompt_tiles": {5: Tile(32, 128)}}])
def test_a_tile_that_it_may_choose_gives_the_product(tmp_path, setting):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plain, tuned = (backend.triton_backend(device, torch.half, each) for each in (UNTUNED, Tuning(**setting)))
    weight = plain.layout.pack([plain.layout.prepare(quantized(tmp_path, device, 512, (4, 128, False)))])
    x, step = torch.randn(5, 512, device=device).half(), "decode" if "step_tiles" in setting else "prefill"
    got, want = (getattr(each, step).multiply(x, weight, None) for each in (tuned, plain))
    assert pocket.error(got, want) < 1e-6
