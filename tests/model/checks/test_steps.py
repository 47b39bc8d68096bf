"""A feature that fails on a card is given up, and the requests get the answers that they would have got."""

from dataclasses import replace

import pytest
import torch
from support import checks, pocket, recorded_graphs
from support.recorded_graphs import Graph, capturable_references

from cogmill.kernels import variants
from cogmill.kernels.tuning import UNTUNED
from cogmill.model import graphs, speculation
from cogmill.runtimes import native

CPU = torch.device("cpu")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the faults are put into pretend graphs"),
]


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Loads the pocket model on a pretend card. `change` makes its backend from a right one and its settings."""
    recorded_graphs.install(monkeypatch)
    checks.shorten(monkeypatch, (16,))
    checks.forget_verdicts(monkeypatch, tmp_path)

    def load(change=lambda backend, tuning: backend, **options):
        def build(tuning):
            backend = change(capturable_references(CPU, torch.half), tuning)
            return replace(backend, needs_check=True, tuning=tuning, rebuild=build)

        monkeypatch.setattr(native, "backend_for", lambda *_: build(UNTUNED))
        return pocket.load("fp16", **{"loras": {}, "max_batch": 2, "speculation": 1} | options)

    return load


def assert_serves(llm, given_up):
    llm.add_lora("pirate", pocket.LORAS["lora-pirate"])
    streams = {
        lora: llm.stream(pocket.HELLO, **pocket.GREEDY, max_new_tokens=5, lora=lora) for lora in (None, "pirate")
    }
    for lora, stream in streams.items():
        text = stream.result().text
        assert len(text) > 5 and pocket.ANSWERS[pocket.HELLO]["lora-pirate" if lora else "base"].startswith(text)
    assert llm.healthy and sorted(llm.kernel_faults) == given_up


def graphs_of(feature, holder, kinds):
    """Whether those graphs belong to the feature. Only a step with drafts can have more rows than the batch."""
    if kinds is not None:
        return feature == "adapter_graphs"
    if isinstance(holder, graphs.PromptGraphs):
        return feature == "prompt_graphs"
    return feature == ("drafts" if holder.sizes[-1] > 2 else "decode_graphs")


def spoil_graphs(monkeypatch, feature, spoil):
    """While the feature's graphs are recorded, `spoil` is called with each."""
    for kind in (graphs.PromptGraphs, graphs.DecodeGraphs):

        def record(holder, kinds, right=kind.record):
            with monkeypatch.context() as patch:
                if graphs_of(feature, holder, kinds):
                    patch.setattr(torch.cuda, "CUDAGraph", lambda: spoil(Graph()))
                right(holder, kinds)

        monkeypatch.setattr(kind, "record", record)


def fails(graph):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def skips_work(graph):
    graph.replay = lambda: [call() for call in graph.work[: len(graph.work) // 2]]
    return graph


def test_nothing_is_given_up_on_a_sound_card(load, caplog):
    with load() as llm:
        assert_serves(llm, [])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("feature", ["drafts", "adapter_graphs", "prompt_graphs", "decode_graphs"])
@pytest.mark.parametrize(("spoil", "reason"), [(fails, "not permitted"), (skips_work, "other bits")])
def test_graphs_that_fail_cost_only_their_feature(load, monkeypatch, caplog, feature, spoil, reason):
    spoil_graphs(monkeypatch, feature, spoil)
    with load() as llm:
        assert_serves(llm, [feature])
        assert reason in llm.kernel_faults[feature] and caplog.text.count(f"{feature} is given up") == 1


def test_a_mismatch_is_remembered_and_an_error_is_not(load, monkeypatch):
    with monkeypatch.context() as patch:
        spoil_graphs(patch, "prompt_graphs", fails)
        load().close()
    with monkeypatch.context() as patch:
        spoil_graphs(patch, "drafts", skips_work)
        load().close()
    with load() as llm:
        assert list(llm.kernel_faults) == ["drafts"]


def changed(name, change):
    """A backend whose operation goes through `change`, with its result and the launch settings."""

    def backend_with(backend, tuning):
        right = variants.operations_of(backend)[name]
        return variants.with_operations(backend, {name: lambda *given: change(right(*given), tuning)})

    return backend_with


def unsupported(result, tuning):
    if tuning.dependent_launch:
        raise RuntimeError("Triton Error [CUDA]: operation not supported")
    return result


def races(result, tuning):
    return result + 1e-3 if tuning.dependent_launch and Graph.capturing else result


def not_capturable(result, tuning):
    return unsupported(result, tuning) if Graph.capturing else result


@pytest.mark.parametrize("fault", [unsupported, races, not_capturable])
def test_dependent_launch_takes_the_blame_for_a_fault_that_goes_with_it(load, fault):
    with load(changed("decode.multiply", fault)) as llm:
        assert_serves(llm, ["dependent_launch"])


@pytest.mark.parametrize(
    ("operation", "feature"),
    [
        ("sampler.draw", "drafts"),
        ("prefill.gate", "prompt_graphs"),
        ("decode.add_lora", "adapter_graphs"),
        ("head.multiply", "decode_graphs"),
    ],
)
def test_a_wrong_kernel_turns_off_only_the_graphs_that_hold_it(load, operation, feature):
    with load(changed(operation, lambda result, _: result + 1)) as llm:
        assert_serves(llm, sorted([operation, feature]))


def test_a_row_that_depends_on_its_batch_gets_a_warning(load, caplog):
    with load(changed("decode.gate", lambda result, _: result * (1 + 1e-3 * len(result))), max_batch=3) as llm:
        assert "a decode step is not steady" in caplog.text and list(llm.kernel_faults) == ["drafts"]


@pytest.mark.parametrize("fault", ["graphs", "timing"])
def test_a_draft_model_that_fails_is_left_out(load, monkeypatch, fault):
    if fault == "graphs":
        spoil_graphs(monkeypatch, "drafts", fails)
    else:
        monkeypatch.setattr(speculation, "measure_costs", lambda *_: 1 / 0)
    with load(draft_model=pocket.POCKET / "fp16", speculation="auto") as llm:
        assert_serves(llm, ["drafts"])
        assert llm.stats.drafted_tokens == 0


def adapter_on(folder, *modules):
    def keep(tensors):
        return {name: tensor for name, tensor in tensors.items() if any(module in name for module in modules)}

    folder.mkdir()
    pocket.edit_tensors(adapter := pocket.copy("lora-pirate", folder), keep)
    return adapter


def test_an_adapter_launches_only_where_it_changes_something(load, tmp_path):
    """However many different adapters come, the sets of graphs are bounded, and the answers stay the same."""
    launches = []

    def counting(backend, tuning):
        def add_lora(product, x, site, rows):
            if Graph.capturing:
                Graph.capturing.work.append(lambda: launches.append(site))
            return backend.decode.add_lora(product, x, site, rows)

        return variants.with_operations(backend, {"decode.add_lora": add_lora, "prefill.add_lora": add_lora})

    modules = [("q_proj", "v_proj"), ("o_proj",), ("down_proj",), ("up_proj",), ("q_proj", "o_proj")]
    loras = {"+".join(names): adapter_on(tmp_path / str(n), *names) for n, names in enumerate(modules)}
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "logprobs": 1, "seed": 0}
    with load(counting, loras=loras, speculation="off") as llm:
        counts, answers = [], []
        for lora in (None, *loras):
            launches.clear()
            answers.append(llm.generate([5, 6], lora=lora, **settings))
            counts.append(len(launches))
        assert not llm.kernel_faults
    assert counts == [0, 4, 4, 4, 16, 16]  # two layers, in a prompt and one step
    with load(lambda backend, _: replace(backend, capturable=False), loras=loras, speculation="off") as llm:
        assert answers == [llm.generate([5, 6], lora=lora, **settings) for lora in (None, *loras)]
