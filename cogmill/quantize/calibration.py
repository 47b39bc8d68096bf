"""The text that GPTQ calibrates on: the user's, or the model's own."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cogmill.compare import windows_of
from cogmill.errors import InputError
from cogmill.inputs.files import decoded
from cogmill.llm import LLM
from cogmill.params import Prompt

_SHORTEST = 16  # tokens; gptqmodel drops a sample that is much shorter
_TASKS = (
    *("Explain {} to a beginner.", "Write a short story about {}.", "Write a Python program that deals with {}."),
    *("Set a problem in arithmetic about {}, and solve it step by step.", "Write a news report on {}."),
    *("Give the main facts about {} as JSON.", "Write a letter about {}, in French, German, Spanish or Chinese."),
    "Compare two views of {}, and give your own.",
)
_TOPICS = (
    *("tides", "the Roman Empire", "vaccines", "baking bread", "interest rates", "chess", "volcanoes", "jazz"),
    *("databases", "a rental contract", "football", "evolution", "a trip to Kenya", "prime numbers", "sleep"),
    *("elections", "car engines", "poetry", "passwords", "farming", "black holes", "a job interview", "bridges"),
)


def read_documents(file: Path) -> list[Prompt]:
    """A file's text, or from JSON lines each one's `messages` or `text`, which is how training sets are kept."""
    content = decoded("--calibration", file.read_bytes())
    if file.suffix.lower() not in (".jsonl", ".ndjson"):
        return [content]
    lines = enumerate(content.split("\n"), 1)
    return [_document(line, f"{file}, line {number}") for number, line in lines if line.strip()]


def samples_from(llm: LLM, lora: str | None, documents: list[Prompt], count: int, length: int) -> list[list[int]]:
    """Up to `count` runs of tokens, drawn from all over the documents."""
    pieces = [piece for document in documents for piece in _pieces(document, length)]
    random.Random(0).shuffle(pieces)

    def runs() -> Iterator[list[int]]:
        for piece in pieces:
            text = piece if isinstance(piece, str) else llm.detokenize(llm.tokenize(piece, lora), lora, special=True)
            yield from (run for run in windows_of(llm, lora, [text], count * length, length) if len(run) >= _SHORTEST)

    return list(itertools.islice(runs(), count))


def written_samples(llm: LLM, lora: str | None, count: int, length: int) -> list[list[int]]:
    """The model's answers to varied tasks, each with its prompt. They are drawn unfiltered, so that they vary too."""
    tasks = [task.format(topic) for task in _TASKS for topic in _TOPICS]
    random.Random(0).shuffle(tasks)
    prompts = []
    for task in itertools.islice(itertools.cycle(tasks), count):
        prompt: Prompt = [{"role": "user", "content": task}] if llm.has_chat_template(lora) else f"{task}\n\n"
        prompts.append(llm.tokenize(prompt, lora))
    each = [{"seed": seed, "max_new_tokens": max(1, length - len(ids))} for seed, ids in enumerate(prompts)]
    answers = llm.batch(prompts, each, lora=lora, temperature=1, top_k=0, progress=True)
    return [[*ids, *answer.token_ids][:length] for ids, answer in zip(prompts, answers, strict=True)]


def _document(line: str, place: str) -> Any:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON ({error})", "calibration") from None
    match row:
        case {"messages": [dict(), *_] as document} | {"text": str(document)}:
            return document
    raise InputError(f"{place} should be an object with a list of messages, or with text", "calibration")


def _pieces(document: Prompt, length: int) -> list[Prompt]:
    """A long text in pieces of a few samples each, so that only those that are drawn are tokenized."""
    if not isinstance(document, str):
        return [document]
    return [document[start : start + 8 * length] for start in range(0, len(document), 8 * length)]
