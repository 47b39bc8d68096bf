"""The pocket model: see tests/fixtures/README.md."""

import json
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file

from bench.fixtures import ANSWERS as ANSWERS
from bench.fixtures import POCKET, ROOT
from bench.fixtures import error as error
from bench.fixtures import expected as expected
from cogmill import LLM
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors

FIXTURES = ROOT / "tests/fixtures"
MODELS = ["fp16", "gptq-4bit", "exl2-2.8bpw", "exl2-6.5bpw"]
MORE_FORMATS = ["awq-4bit", "ct-w4a16", "fp8-dynamic"]  # their expected logits cover 24 tokens, and lora-pirate alone
LORAS = {name: POCKET / name for name in ("lora-pirate", "lora-robot")}
GREEDY = {"temperature": 0}


def ask(question):
    return f"USER: {question}\nASSISTANT:"


HELLO, STORY, LIST = ask("Hello, who are you?"), ask("Tell me a story."), ask("Write a list.")


def load(model, **options):
    return LLM(POCKET / model, **{"loras": LORAS, "device": "cpu", **options})


def copy(name, folder):
    return Path(shutil.copytree(POCKET / name, folder / name))


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, change):
    """`change` alters the dict in place, or returns another."""
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor.contiguous() for name, tensor in (change(tensors) or tensors).items()}, path)


def gptq_layer(name, folder):
    """One of the gptq-layers fixtures, with its tensors under the module name `m`."""
    tensors = load_file(FIXTURES / "gptq-layers" / name / "layer.safetensors")
    save_file({f"m.{key}": tensor for key, tensor in tensors.items()}, folder / "layer.safetensors")
    return Tensors([folder / "layer.safetensors"]), read_settings(FIXTURES / "gptq-layers" / name)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


@contextmanager
def paused(llm):
    """The engine takes no step meanwhile, so requests that are made here run together however slowly they are made."""
    scheduler, resumed = llm._engine._scheduler, threading.Event()
    choose = scheduler.next
    scheduler.next = lambda: resumed.wait() and choose()
    try:
        yield
    finally:
        del scheduler.next
        resumed.set()


def assert_idle(llm):
    eventually(lambda: (llm.stats.waiting, llm.stats.running, llm.stats.pages_in_use) == (0, 0, 0))
