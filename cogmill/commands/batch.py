"""`cogmill batch`: a file of prompts to a file of answers."""

import json
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cogmill.batch import output
from cogmill.batch.columns import output_names
from cogmill.batch.keys import digest_of
from cogmill.batch.rows import FileRow, RowFile
from cogmill.batch.run import Answer, Row, run_batch
from cogmill.errors import InputError, brief
from cogmill.llm import LLM
from cogmill.request import Params
from cogmill.result import Completion
from cogmill.serving.cog.inputs import ALIASES, params_of, translate
from cogmill.settings import assignments

log = logging.getLogger(__name__)

_FLAG = TypeAdapter(bool)
_TEXTS = ("prompt", "system_prompt", "prompt_template", "lora")
# The parameters that a column may name by itself. No name may join them: users' files have columns of every name.
NAMES = (
    *("prompt", "messages", "system_prompt", "prompt_template", "use_lora", "lora", "lora_scale"),
    *("max_new_tokens", "max_tokens", "min_new_tokens", "min_tokens", "stop", "stop_sequences", "seed"),
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "logprobs", "echo", "token_healing"),
    *("repetition_penalty", "repetition_range", "presence_penalty", "frequency_penalty"),
)
_RESULTS = ("text", "finish_reason", "seed", "prompt_tokens", "completion_tokens")
_COLUMNS = ("line", "answer", *_RESULTS, "logprobs", "error")
_SHOWN = 20  # columns that the log names


def run(
    source: RowFile, target: Path, pairs: Sequence[str], options: Mapping[str, Any], cache: Path | None, **settings: Any
) -> int:
    """Returns how many answers failed. The whole output is written each time, from the cache and the model."""
    output.check_name(target)
    cache = cache or target.with_name(f"{target.name}.cache")
    _check_apart(source.path, target, cache)
    defaults = _defaults(pairs)
    params_of(defaults, list(options.get("loras", ())))
    total, carried = _survey(source)

    failed, pending = 0, deque[FileRow]()
    with output.writer(target, [_COLUMNS[0], *carried.values(), *_COLUMNS[1:]]) as write, LLM(**options) as llm:
        for answer in run_batch(
            llm, _rows(llm, source, defaults, pending), total, progress=True, cache=cache, **settings
        ):
            if answer.index == 0:
                file_row = pending.popleft()
            if not isinstance(answer.outcome, Completion):
                failed += 1
                log.error("%s, %s: %s", source.path, answer.row.place, answer.outcome)
            write(_record(file_row, answer, carried))
    log.info("Wrote %s: %d rows%s.", target, total, f", with {failed} errors" if failed else "")
    return failed


def _check_apart(source: Path, target: Path, cache: Path) -> None:
    """Nothing that the run writes may be the input, under any name, or another of the files that it writes."""
    files = [source, target, *output.working_files(target), cache, cache.with_name(f"{cache.name}-journal")]
    for first, second in combinations(files, 2):
        if first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second)):
            raise InputError(
                f"{first} would be overwritten: the input, the output and the cache should be different files", "output"
            )


def _survey(source: RowFile) -> tuple[int, dict[str, str]]:
    """Read the whole file before any work. Gives the number of rows, and each copied column's name in the output."""
    total, carried = 0, dict[str, None]()
    for file_row in source:
        total += 1
        carried |= dict.fromkeys(file_row.carried)
    if total == 0:
        raise InputError(f"{source.path} holds no prompts")
    if source.title_lines:
        log.info("Lines above the header were passed over: %d.", source.title_lines)
    if carried:
        shown = ", ".join(map(brief, list(carried)[:_SHOWN])) + (", ..." if len(carried) > _SHOWN else "")
        log.info("Not parameters, so copied to the output: %s.", shown)
    for name, parameter in list(source.columns.resembles.items())[:_SHOWN]:
        log.warning("The column %s has no effect on the answers. If you meant %r, rename it.", brief(name), parameter)
    return total, output_names(carried, _COLUMNS)


def _rows(llm: LLM, source: RowFile, defaults: dict[str, Any], pending: deque[FileRow]) -> Iterator[Row]:
    repeats: Counter[bytes] = Counter()
    notes: set[str] = set()
    for file_row in source:
        pending.append(file_row)
        place = f"line {file_row.line}"
        try:
            if file_row.error:
                raise InputError(file_row.error)
            fields = {name: _typed(name, value) for name, value in file_row.fields.items()}
            _check_kinds(fields)
            overridden = {ALIASES.get(name, name) for name in fields}
            inputs = {name: value for name, value in defaults.items() if ALIASES.get(name, name) not in overridden}
            ids = fields.pop("prompt") if isinstance(fields.get("prompt"), list) else None
            if ids is not None and (inputs | fields).keys() & {"messages", "system_prompt", "prompt_template"}:
                raise InputError("a prompt that is a list cannot have messages, a system_prompt or a prompt_template")
            request = translate(llm, inputs | fields)
        except InputError as error:
            yield Row(place, "", error)
            continue
        prompt, params = request.prompt if ids is None else ids, request.params
        if ids is None and request.note not in notes:
            notes.add(request.note)
            log.info("From %s: %s", place, request.note)
        if params.seed is None:  # from the prompt, so that a resumed or reordered file gives the same answers
            repeats[key := digest_of(prompt)] += 1
            params = params.model_copy(update={"seed": int.from_bytes(digest_of([key.hex(), repeats[key]])[:4])})
        yield Row(place, prompt, params)


def _defaults(pairs: Sequence[str]) -> dict[str, Any]:
    texts = assignments(pairs, NAMES)
    for name in ("prompt", "messages"):
        if name in texts:
            raise InputError(f"-i {name} cannot be given to a batch: each row of the file brings its own", name)
    return {name: _typed(name, text) for name, text in texts.items()}


def _typed(name: str, value: Any) -> Any:
    """A cell's text as the value it stands for. `Params` reads plain numbers itself."""
    if name == "use_lora":
        try:
            return _FLAG.validate_python(value.strip() if isinstance(value, str) else value)
        except ValueError:
            raise InputError(f"use_lora={brief(value)}: should be true or false") from None
    if not isinstance(value, str) or name in _TEXTS:
        return value.strip() if name == "lora" and isinstance(value, str) else value
    if name in ("messages", "logit_bias") or (name in ("stop", "stop_sequences") and value.startswith('["')):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{name}={brief(value)}: should be JSON") from None
    if name in ("stop", "stop_sequences"):
        return value
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if Params.model_fields[ALIASES.get(name, name)].annotation is float:
        return text.replace(",", ".")  # none of these reaches a thousand, so a comma is a decimal one
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise InputError(f"{name}={brief(value)} could have a decimal mark or a thousands mark; write digits alone")
    return int(text) if re.fullmatch(r"-?\d{1,20}", text) else text


def _check_kinds(fields: Mapping[str, Any]) -> None:
    """Cog's inputs take any empty value for one that is not set, which would let 0, false and [] pass."""
    for name in _TEXTS:
        value = fields.get(name, "")
        if not isinstance(value, str) and not (name == "prompt" and isinstance(value, list) and value):
            raise InputError(f"{name}={brief(value)}: should be text", name)
    messages = fields.get("messages", [])
    if not isinstance(messages, list) or not (messages or "prompt" in fields):
        raise InputError(f"messages={brief(messages)}: should be a list of one or more objects", "messages")


def _record(row: FileRow, answer: Answer, names: Mapping[str, str]) -> dict[str, Any]:
    carried = {names.get(name, name): value for name, value in row.carried.items()}
    record = {"line": row.line, **carried, "answer": answer.index}
    if not isinstance(done := answer.outcome, Completion):
        return record | {"error": str(done)}
    record |= {name: getattr(done, name) for name in _RESULTS}
    return record if done.logprobs is None else record | {"logprobs": done.to_openai()["choices"][0]["logprobs"]}
