"""Mixed requests against real servers: cancels, stalls, bad input, heavy patterns and changing adapters.

Exits with 1 on any fault.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from bench import soak_adapters
from bench.cog_client import (
    TIMEOUT,
    Server,
    cancel,
    cancelled_at_once,
    cog_server,
    events,
    is_running,
    post,
    stalled_upload,
    unread,
)
from bench.fixtures import POCKET

ADAPTERS = ("lora-pirate", "lora-robot")
CONTEXT = 2048  # also the size of the cache, so that requests wait and are set aside
KINDS = {
    "plain": 31,
    "streamed": 31,
    "cancelled": 6,
    "cancelled early": 5,
    "left": 7,
    "left early": 2,
    "stalled": 4,
    "out of range": 4,
    "refused": 8,
    "over-long": 2,
    "heavy pattern": 4,
    "stalled upload": 2,
}
# Each has the same outcome under load as alone. None stands for either a refusal or an answer.
HEAVY: list[tuple[dict[str, str], str | None]] = [
    ({"regex": "[ab]c{1000000}"}, "failed"),
    ({"json_schema": json.dumps({"type": "string", "pattern": "c{1000000}"})}, "failed"),
    ({"regex": "[ab]c{40000}"}, "succeeded"),
    ({"regex": "((c{100}){100}){100}"}, "succeeded"),
    ({"json_schema": json.dumps({"const": "c" * 40000})}, "succeeded"),
    ({"json_schema": json.dumps({"type": "string", "pattern": "^c*$", "minLength": 40000})}, "succeeded"),
    ({"regex": ".*[aeiou].{12}"}, None),
]
UPLOAD_BYTES = 2**18
LONG = {"min_new_tokens": 1500, "max_new_tokens": 1500}
MOST_WORDS = 16 * CONTEXT  # of an over-long prompt; with megabytes, the slack in Cog's own heap would hide a leak
GROWTH = 0.03  # of resident memory, which the allocator's own slack stays under


def seeded_inputs(count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    return [
        {
            "prompt": "USER: Count to ten.\nASSISTANT: one, two, three.\n" * rng.choice([0, 0, 5, 12])
            + "USER: Tell me a story.\nASSISTANT:",
            "seed": seed,
            "temperature": rng.choice([0, 0.8, 1.4]),
            "repetition_penalty": rng.choice([1, 1.15]),
            "min_new_tokens": rng.choice([0, 0, 70]),
            "max_new_tokens": 80,
            "stop_sequences": rng.choice(["", "", "river,cave"]),
            **rng.choice([{}, *({"lora": name} for name in ADAPTERS)]),
        }
        for seed in range(count)
    ]


def outcome(url: str, constraint: dict[str, str]) -> tuple[str, str]:
    """The status of a prediction with that constraint, and its text or its error."""
    reply = post(url, {"seed": 1, "max_new_tokens": 40, **constraint}).json()
    return reply["status"], reply.get("error") or "".join(reply["output"])


def visit(
    url: str, number: int, alone: list[tuple[dict[str, Any], str]], heavy_alone: list[tuple[str, str]]
) -> tuple[str, bool]:
    """Send one request of a random kind. Returns the kind, and whether the outcome was right."""
    rng = random.Random(number)
    (kind,), (inputs, answer) = rng.choices(list(KINDS), list(KINDS.values())), rng.choice(alone)
    if kind == "plain":
        return kind, "".join(post(url, inputs).json()["output"]) == answer
    if kind == "streamed":
        return kind, "".join(data["chunk"] for name, data in events(url, inputs) if name == "output") == answer
    if kind == "out of range":
        return kind, post(url, inputs | {"top_p": 2}).status_code == 422
    if kind == "refused":
        fault = rng.choice([{"lora": "parrot"}, {"prompt": "🦙" * CONTEXT}, {"prompt_template": "no place"}])
        return kind, "Error" in post(url, inputs | fault).json()["error"]
    if kind == "over-long":
        words = rng.randrange(CONTEXT, MOST_WORDS)
        return kind, "ContextLengthError" in post(url, inputs | {"prompt": "story " * words}).json()["error"]
    if kind == "heavy pattern":
        (constraint, status), want = rng.choice(list(zip(HEAVY, heavy_alone, strict=True)))
        return kind, outcome(url, constraint) == want and status in (None, want[0])
    if kind == "stalled upload":
        with stalled_upload(f"{url}/predictions", UPLOAD_BYTES):
            return kind, "".join(post(url, inputs).json()["output"]) == answer
    if kind == "cancelled early":
        reply = cancelled_at_once(url, inputs | LONG, f"soak-{number}")
        stopped = reply["status"] == "canceled" or "CancelationException" in reply.get("error", "")
        return kind, stopped and reply["metrics"].get("output_token_count", 0) < LONG["max_new_tokens"]
    if kind == "stalled":
        return kind, read_late(url, inputs, f"soak-{number}") == answer
    if kind == "left early":
        try:
            return kind, requests.post(
                f"{url}/predictions", json={"input": inputs | LONG}, timeout=0.1
            ).status_code == 409
        except requests.Timeout:
            return kind, True
    with contextlib.closing(events(url, inputs | LONG, identity=f"soak-{number}")) as stream:
        started = any(name == "output" for name, _ in stream)
        if kind == "left":
            return kind, started
        cancel(url, f"soak-{number}")
        return kind, [data for _, data in stream][-1]["status"] == "canceled"


def read_late(url: str, inputs: dict[str, Any], identity: str) -> str | None:
    """The text of a stream that is left unread until its prediction has ended and given up its slot."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with unread(f"{url}/predictions", {"id": identity, "input": inputs}, "text/event-stream") as connection:
            if (reply := connection.getresponse()).status == 409:
                time.sleep(0.005)
                continue
            while is_running(url, identity):
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.1)
            *_, final = (line[5:] for line in reply.read().splitlines() if line.startswith(b"data:"))
            return "".join(json.loads(final)["output"])
    return None


def at_rest(server: Server) -> tuple[int, int]:
    """Resident bytes and pages in use, once the requests whose clients have left have had time to end."""
    time.sleep(1)
    pages = post(server.url, {"max_new_tokens": 1}).json()["metrics"]["cache_pages_in_use"]
    return sum(process.memory_info().rss for process in server.family()), pages


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--warm-up", type=int, default=1000, help="requests until every thread's heap has grown")
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    rounds = [range(-args.warm_up, 0), range(1, args.requests + 1)]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.clients) as pool:
        Path(folder, "loras").mkdir()
        for name in ADAPTERS:
            Path(folder, "loras", name).symlink_to(POCKET / name)
        flags = ("--model", POCKET / "gptq-4bit", "--max-seq-len", CONTEXT, "--cache-tokens", CONTEXT)
        with cog_server(*flags, log=Path(folder, "log")) as server:
            alone = [(inputs, "".join(post(server.url, inputs).json()["output"])) for inputs in seeded_inputs(48)]
            heavy_alone = [outcome(server.url, constraint) for constraint, _ in HEAVY]
            outcomes, rests = Counter[tuple[str, bool]](), []
            for numbers in rounds:
                outcomes.update(pool.map(lambda number: visit(server.url, number, alone, heavy_alone), numbers))
                rests.append(at_rest(server))
        passed = judge("Cog", KINDS, outcomes, rests, "pages in use")
        (scratch := Path(folder, "changing")).mkdir()  # a server that starts beside `loras` would list those too
        changing = soak_adapters.run(POCKET / "gptq-4bit", scratch, pool, rounds)
        passed &= judge("Changing adapters", soak_adapters.KINDS, *changing, "adapters listed")
    return 0 if passed else 1


def judge(
    title: str, kinds: Iterable[str], outcomes: Counter[tuple[str, bool]], rests: list[tuple[int, int]], left: str
) -> bool:
    (memory_before, left_before), (memory_after, left_after) = rests
    print(title)
    for kind in kinds:
        print(f"  {kind}: {outcomes[kind, True]} right, {outcomes[kind, False]} wrong")
    print(f"  resident memory: {memory_before / 2**20:.0f} MiB after warm-up, {memory_after / 2**20:.0f} at the end")
    print(f"  {left}: {left_before} after warm-up, {left_after} at the end")
    all_right = all(right for _, right in outcomes)
    return all_right and left_before + left_after == 0 and memory_after <= memory_before * (1 + GROWTH)


if __name__ == "__main__":
    sys.exit(main())
