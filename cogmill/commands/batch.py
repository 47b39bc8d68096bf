"""`cogmill batch`: a file of prompts to a file of answers."""

import json
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cogmill.batch import output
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
NAMES = (*Params.model_fields, *ALIASES, "prompt", "messages", "system_prompt", "prompt_template", "use_lora")
_RESULTS = ("text", "finish_reason", "seed", "prompt_tokens", "completion_tokens")
_COLUMNS = ("line", "answer", *_RESULTS, "logprobs", "error")


def run(
    source: RowFile, target: Path, pairs: Sequence[str], options: Mapping[str, Any], cache: Path | None, **settings: Any
) -> int:
    """Returns how many answers failed. The whole output is written each time, from the cache and the model."""
    output.check_name(target)
    cache = cache or target.with_name(f"{target.name}.cache")
    if len({path.resolve() for path in (source.path, target, cache)}) < 3:
        raise InputError("the input, the output and the cache should be three different files", "output")
    defaults = _defaults(pairs)
    params_of(defaults, list(options.get("loras", ())))
    total, carried = 0, dict[str, None]()
    for file_row in source:
        total += 1
        carried |= dict.fromkeys(map(_carried_name, file_row.carried))
    if total == 0:
        raise InputError(f"{source.path} holds no prompts")
    if source.title_lines:
        log.info("Lines above the header were passed over: %d.", source.title_lines)
    if carried:
        log.info("Not parameters, so copied to the output: %s.", ", ".join(carried))

    failed, pending = 0, deque[FileRow]()
    with output.writer(target, [_COLUMNS[0], *carried, *_COLUMNS[1:]]) as write, LLM(**options) as llm:
        for answer in run_batch(
            llm, _rows(llm, source, defaults, pending), total, progress=True, cache=cache, **settings
        ):
            if answer.index == 0:
                file_row = pending.popleft()
            if not isinstance(answer.outcome, Completion):
                failed += 1
                log.error("%s, %s: %s", source.path, answer.row.place, answer.outcome)
            write(_record(file_row, answer))
    log.info("Wrote %s: %d rows%s.", target, total, f", with {failed} errors" if failed else "")
    return failed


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


def _carried_name(name: str) -> str:
    return f"input_{name}" if name in _COLUMNS else name


def _record(row: FileRow, answer: Answer) -> dict[str, Any]:
    record = {
        "line": row.line,
        **{_carried_name(name): value for name, value in row.carried.items()},
        "answer": answer.index,
    }
    if not isinstance(done := answer.outcome, Completion):
        return record | {"error": str(done)}
    record |= {name: getattr(done, name) for name in _RESULTS}
    return record if done.logprobs is None else record | {"logprobs": done.to_openai()["choices"][0]["logprobs"]}
