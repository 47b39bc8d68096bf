"""Adapters added, replaced and removed under load, through OpenAI's routes, in a pool that holds only a few."""

import contextlib
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from bench.cog_client import TIMEOUT, Server, stalled_upload
from bench.synthetic import write_adapter
from cogmill import LLM

KINDS = {
    "added": 4,
    "replaced while it runs": 3,
    "removed while it runs": 2,
    "damaged": 1,
    "no adapter": 3,
    "heavy pattern": 1,
    "stalled upload": 1,
}
_RANKS = (1, 2, 4, 8, 8, 8, 16, 16, 32, 32, 64, 100)
_PROMPT = "USER: Count to ten.\nASSISTANT: one, two, three.\n" * 5 + "USER: Tell me a story.\nASSISTANT:"
_SETTINGS: dict[str, Any] = {"seed": 1, "temperature": 1, "top_k": 0}
_TOKENS = 40


class AdapterSoak:
    def __init__(self, server: Server, model: str, answers: dict[Path | None, str], damaged: Path) -> None:
        self._server, self._model, self._answers, self._damaged = server, model, answers, damaged

    def visit(self, number: int) -> tuple[str, bool]:
        """One story of a random kind, under a name of its own. Returns the kind, and whether all was right."""
        rng, name = random.Random(number), f"adapter{number}"
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        first, second = rng.sample([folder for folder in self._answers if folder], 2)
        if kind == "no adapter":
            return kind, "".join(self._text(self._model)) == self._answers[None]
        if kind == "heavy pattern":
            heavy = self._post("completions", model=self._model, prompt="Hi", regex="[ab]c{1000000}", n=32)
            return kind, heavy.status_code == 400 and "regex" in heavy.text
        if kind == "stalled upload":
            with stalled_upload(f"{self._server.url}/v1/completions", 2**20):
                return kind, "".join(self._text(self._model)) == self._answers[None]
        right, now = self._load(name, first), first
        if kind == "damaged":
            right &= not self._load(name, self._damaged)
        text = self._text(name)
        begun = next(text)
        if kind == "replaced while it runs":
            right, now = right and self._load(name, second), second
        elif kind == "removed while it runs":
            return kind, right and self._unload(name) and begun + "".join(text) == self._answers[first]
        right &= begun + "".join(text) == self._answers[first]
        return kind, right and "".join(self._text(name)) == self._answers[now] and self._unload(name)

    def at_rest(self) -> tuple[int, int]:
        """Resident bytes, and the adapters that are still listed."""
        time.sleep(1)
        listed = requests.get(f"{self._server.url}/v1/models", timeout=TIMEOUT).json()["data"]
        return sum(process.memory_info().rss for process in self._server.family()), len(listed) - 1

    def _post(self, route: str, **body: Any) -> requests.Response:
        return requests.post(f"{self._server.url}/v1/{route}", json=body, stream="stream" in body, timeout=TIMEOUT)

    def _load(self, name: str, folder: Path) -> bool:
        return self._post("load_lora_adapter", lora_name=name, lora_path=str(folder), load_inplace=True).ok

    def _unload(self, name: str) -> bool:
        return self._post("unload_lora_adapter", lora_name=name).ok

    def _text(self, model: str) -> Iterator[str]:
        lengths = {"min_tokens": _TOKENS, "max_tokens": _TOKENS}
        with self._post("completions", model=model, prompt=_PROMPT, stream=True, **lengths, **_SETTINGS) as reply:
            reply.raise_for_status()
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["text"]


def run(
    model: Path, scratch: Path, pool: ThreadPoolExecutor, rounds: list[range]
) -> tuple[Counter[tuple[str, bool]], list[tuple[int, int]]]:
    """The outcomes, and the state at rest after each round. The right answers are those of a load at start."""
    folders = [write_adapter(scratch / f"random{n}", model, rank, seed=n) for n, rank in enumerate(_RANKS)]
    for folder, rank in zip(folders, _RANKS, strict=True):  # strong enough for each to have an answer of its own
        (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 10 * rank}))
    with LLM(model, loras={folder.name: folder for folder in folders}) as llm:
        lengths: dict[str, Any] = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        answers = {
            folder: llm.generate(_PROMPT, lora=folder.name if folder else None, **lengths, **_SETTINGS).text
            for folder in [None, *folders]
        }
    assert len(set(answers.values())) == len(answers), "two adapters answer alike, so a mix-up would not show"
    weights = write_adapter(scratch / "damaged", model, 8) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\xff\xff")  # the last value is NaN

    flags = ("--api", "openai", "--model", model, "--allow-lora-updates", "--lora-memory", 3)
    with contextlib.closing(Server(*flags, log=scratch / "openai.log")) as server:
        server.wait_for("/health", "ok")
        soak, outcomes, rests = (
            AdapterSoak(server, model.name, answers, weights.parent),
            Counter[tuple[str, bool]](),
            [],
        )
        for numbers in rounds:
            outcomes.update(pool.map(soak.visit, numbers))
            rests.append(soak.at_rest())
    return outcomes, rests
