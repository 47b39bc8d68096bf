"""Which layers go where. The cards are pretend ones, and the large models only headers."""

import re
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import families, pocket, second_device, sparse_models, stages

from cogmill import InputError, ModelError
from cogmill.formats.containers import open_checkpoint
from cogmill.kernels import backend
from cogmill.model import memory
from cogmill.model.placement import Planner
from cogmill.model.relay import Inbox
from cogmill.options import LoadOptions
from cogmill.runtimes import native

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real card")
CARD, GIB = second_device.CARD, 2**30


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return sparse_models.llama_70b(tmp_path_factory.mktemp("70b"))


@pytest.fixture(scope="module")
def checkpoint(large):
    return open_checkpoint(large, [large / "model.safetensors"], headers_only=True)


def layout(checkpoint, **options):
    places = Planner(checkpoint, None, [], LoadOptions(**options)).places(CARD)
    return {str(place.device): len(place.numbers) for place in places}


@pytest.mark.parametrize(
    ("free", "options", "devices"),
    [
        ((79, 79), {}, ["cuda:0"]),
        ((23, 23), {}, ["cuda:0", "cuda:1"]),
        ((23, 23, 23, 23), {}, ["cuda:0", "cuda:1"]),
        ((17, 17, 17, 17, 17), {}, ["cuda:0", "cuda:1", "cuda:2"]),
        ((47, 47), {"max_seq_len": 2**16}, ["cuda:0", "cuda:1"]),
        ((79, 79), {"gpu_split": "40,40"}, ["cuda:0", "cuda:1"]),
        ((23,), {"gpu_layers": 30}, ["cuda:0", "cpu"]),
        ((11, 11), {"gpu_layers": 30}, ["cuda:0", "cuda:1", "cpu"]),
        ((79,), {"gpu_layers": 99}, ["cuda:0"]),
        ((79,), {"gpu_layers": 0}, ["cpu"]),
    ],
)
def test_a_model_takes_the_cards_that_it_needs(monkeypatch, checkpoint, free, options, devices):
    with second_device.installed(monkeypatch, [size * GIB for size in free]):
        found = layout(checkpoint, **options)
    assert list(found) == devices and found.get("cpu", 0) == max(0, 80 - options.get("gpu_layers", 80))


@pytest.mark.parametrize(("free", "options"), [((23,), {}), ((11, 11), {}), ((23, 23), {"device": "cuda:0"})])
def test_it_never_falls_to_the_cpu_unasked_and_names_a_gpu_layers_that_fits(monkeypatch, checkpoint, free, options):
    with second_device.installed(monkeypatch, [size * GIB for size in free]):
        with pytest.raises(ModelError, match=r"does not fit: 80 layers need 3\d.\d GiB") as refusal:
            layout(checkpoint, **options)
        most = int(re.search(r"gpu_layers=(\d+)", str(refusal.value))[1])
        assert 20 < most < 60 and layout(checkpoint, gpu_layers=most, **options)["cpu"] == 80 - most


@settings(max_examples=12)
@given(st.lists(st.integers(20, 48), min_size=2, max_size=4).filter(lambda sizes: sum(sizes) > 36 + 4 * len(sizes)))
def test_no_other_cut_leaves_a_much_longer_context(checkpoint, sizes):
    options = LoadOptions(gpu_split=sizes)
    planner = Planner(checkpoint, None, [], options)
    places = planner.places(CARD)

    def context(places):
        return memory.MemoryPlan([planner.room(place) for place in places], 2**24, options).capacity().context

    assert [n for place in places for n in place.numbers] == [*range(80)]
    for n, (left, right) in enumerate(pairwise(places)):
        for cut in (left.numbers.stop - 1, left.numbers.stop + 1):
            moved = (
                left._replace(numbers=range(left.numbers.start, cut)),
                right._replace(numbers=range(cut, right.numbers.stop)),
            )
            try:
                assert context([*places[:n], *moved, *places[n + 2 :]]) < 1.1 * context(places)
            except ModelError:  # that cut leaves no room at all
                continue


def test_a_layer_stays_with_the_one_whose_pages_it_reads(monkeypatch, tmp_path, caplog):
    families.write(tmp_path, "gemma4", **stages.LONGER_GEMMA4)
    with second_device.installed(monkeypatch):
        assert layout(open_checkpoint(tmp_path, [tmp_path / "model.safetensors"]), gpu_layers=5) == {
            "cuda:0": 2,
            "cpu": 4,
        }
    assert "2 layers run on the GPU, not gpu_layers=5" in caplog.text


@pytest.fixture
def two_cards(monkeypatch):
    def backend_for(device, dtype):
        return backend.cpu_backend() if device.type == "cpu" else backend.reference_backend(device, dtype, "")

    monkeypatch.setattr(native, "backend_for", backend_for)
    with second_device.installed(monkeypatch, [2**32] * 2):
        yield


def answer(**options):
    with pocket.load("gptq-4bit", device="cuda", max_batch=2, speculation=1, **options) as llm:
        done = llm.generate(pocket.HELLO, lora="lora-pirate", temperature=0, max_new_tokens=6, logprobs=2, echo=True)
        return done.text, done.logprobs, dict(llm.kernel_faults), llm._runtime.description


def test_no_tensor_strays_between_two_cards_and_the_cpu(two_cards):
    *one, _ = answer()
    *two, description = answer(gpu_split="2,2")
    assert one == two and "on cuda:0" in description and "on cuda:1" in description
    text, _, _, description = answer(gpu_layers=1)
    assert text == one[0] and re.search("layer 0 on cuda:0.* on cpu", description)


def test_a_board_that_loses_copies_between_cards_goes_through_the_host(two_cards, monkeypatch):
    want, receive = answer(gpu_split="2,2"), Inbox.receive

    def losing(inbox, stream):
        direct = stream.device.type == "cuda" and stream.device != inbox.stream.device and not inbox.through_host
        return receive(inbox, stream * 0 if direct else stream)

    monkeypatch.setattr(Inbox, "receive", losing)
    text, logprobs, faults, _ = answer(gpu_split="2,2")
    assert (text, logprobs) == want[:2] and list(faults) == ["peer_copies"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_split": "2,2,2"}, "gpu_split has 3 sizes, but torch sees 2"),
        ({"gpu_split": "2,2", "device": "cuda:1"}, "gpu_split begins at cuda:0"),
        ({"gpu_split": "2,2", "device": "cpu"}, "gpu_split=.* cannot be had"),
    ],
)
def test_a_split_that_cannot_be_had_is_refused(two_cards, options, message):
    with pytest.raises(InputError, match=message):
        pocket.load("fp16", **{"device": "cuda"} | options)
