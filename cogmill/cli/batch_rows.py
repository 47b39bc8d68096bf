"""The work of `cogmill batch`: it reads the rows, and writes their answers."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

from cogmill.batch import output
from cogmill.batch.columns import BARE, NEST, PARAMETERS, PROMPTS, is_nested, listed, output_names, plain
from cogmill.batch.rows import FileRow, RowFile
from cogmill.batch.run import run_batch
from cogmill.batch.work import Answer, Pause, Row
from cogmill.cli import batch_openai
from cogmill.cli.batch_inputs import Translator, defaults_of, inputs_of
from cogmill.errors import BusyError, InputError, brief
from cogmill.inputs.startup import with_named_adapter
from cogmill.inputs.translate import params_of
from cogmill.llm import LLM
from cogmill.result import Completion
from cogmill.serving.options import ServerOptions

log = logging.getLogger(__name__)

_RESULTS = ("text", "finish_reason", "seed", "prompt_tokens", "completion_tokens")
_COLUMNS = ("line", "answer", *_RESULTS, "logprobs", "error")
_PARTS = ("reasoning", "content", "tool_calls")  # common in data sets, whose columns keep these names
_WARNINGS = 20  # about columns


def run(
    source: RowFile,
    target: Path,
    pairs: Sequence[str],
    options: Mapping[str, Any],
    cache: Path | None,
    server: ServerOptions | None = None,
    **settings: Any,
) -> int:
    """Returns how many answers failed. The whole output is written each time, from the cache and the model."""
    output.check_name(target)
    settings["cache"] = cache or target.with_name(f"{target.name}.cache")
    _check_apart(source.path, target, settings["cache"])
    if not batch_openai.holds_requests(source):
        if server and server.model_fields_set:
            raise InputError("--served-model-name and --reasoning apply only to a file of OpenAI's requests")
        total, failed = _run_rows(source, target, defaults_of(pairs), options, settings)
    elif pairs or settings.get("n", 1) != 1:
        raise InputError(f"{source.path} holds OpenAI's requests, so -i and -n do not apply: set those in each body")
    elif target.suffix.lower() in output.TABLES:
        raise InputError(f"{source.path} holds OpenAI's requests, so {target} should end in .jsonl", "output")
    else:
        total, server = sum(1 for _ in source.values()), server or ServerOptions()
        options, name = with_named_adapter(options, server.served_model_name)
        server = server.model_copy(update={"served_model_name": name})
        with output.writer(target) as write, LLM(**options) as llm:
            failed = batch_openai.answer(llm, source, total, write, server, **settings)
    log.info("Wrote %s: %d rows%s.", target, total, f", with {failed} errors" if failed else "")
    return failed


def _run_rows(
    source: RowFile, target: Path, defaults: dict[str, Any], options: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[int, int]:
    _check_defaults(source, defaults, list(options.get("loras", ())))
    total, carried = _survey(source)
    parts = output_names(_PARTS, set(carried.values()), "output_")
    failed, pending = 0, deque[FileRow]()

    def rows(translator: Translator) -> Iterator[Row | Pause]:
        for file_row in source:
            pending.append(file_row)
            while True:
                try:
                    row = translator.row(file_row)
                    break
                except BusyError:
                    if len(pending) == 1:  # no other row can make room
                        raise
                yield Pause()
            yield row

    with (
        output.writer(target, [_COLUMNS[0], *carried.values(), *_COLUMNS[1:]], list(parts.values())) as write,
        LLM(**options) as llm,
        closing(Translator(llm, defaults)) as translator,
    ):
        for answer in run_batch(llm, rows(translator), total, progress=True, **settings):
            file_row = pending.popleft() if answer.index + 1 == settings.get("n", 1) else pending[0]
            if not isinstance(answer.outcome, Completion):
                failed += 1
                log.error("%s, %s: %s", source.path, answer.row.place, answer.outcome)
            write(_record(file_row, answer, carried, parts))
    return total, failed


def _check_apart(source: Path, target: Path, cache: Path) -> None:
    """Nothing that the run writes may be the input, under any name, or another of the files that it writes."""
    files = [source, target, *output.working_files(target), cache, cache.with_name(f"{cache.name}-journal")]
    for first, second in combinations(files, 2):
        if first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second)):
            raise InputError(
                f"{first} would be overwritten: the input, the output and the cache should be different files", "output"
            )


def _check_defaults(source: RowFile, defaults: Mapping[str, Any], adapters: list[str]) -> None:
    """A mistake in `-i` stops the run. Some defaults make sense only with a row, as `tool_choice` does with `tools`."""
    try:
        params_of(defaults, adapters)
    except InputError:
        for row in source:
            with suppress(InputError):
                params_of(inputs_of(row, defaults), adapters)
                return
        raise


def _survey(source: RowFile) -> tuple[int, dict[str, str]]:
    """Read the whole file before any work. Gives the number of rows, and each copied column's name in the output."""
    total, carried, columns = 0, dict[str, None](), source.columns
    for file_row in source:
        total += 1
        carried |= dict.fromkeys(file_row.carried)
    if total == 0:
        raise InputError(f"{source.path} holds no prompts")
    if source.template:
        source.template.check(columns.parameter)
    elif carried and set(PROMPTS).isdisjoint(columns.parameter.values()):
        raise InputError(
            f"{source.path} has no prompt or messages column, only {listed(carried)}; "
            "--template makes prompts from other columns"
        )
    if source.title_lines:
        log.info("Lines above the header were passed over: %d.", source.title_lines)
    if carried:
        log.info("Not parameters, so copied to the output: %s.", listed(carried))
    warnings = {name: f"If you meant {parameter!r}, rename it" for name, parameter in columns.resembles.items()}
    for name in (name for name in carried if plain(name) not in columns.data):
        if plain(name) == NEST:
            warnings[name] = "No row has a JSON object of parameters there"
        elif is_nested(name):
            warnings.setdefault(name, "No parameter has that name")
    for name, cause in list(warnings.items())[:_WARNINGS]:
        log.warning("The column %s has no effect on the answers. %s.", brief(name), cause)
    if later := [name for name in carried if plain(name) in PARAMETERS and plain(name) not in (*BARE, *columns.data)]:
        log.info("To set a parameter with %s, write %s.NAME, or put it in a %s object.", listed(later), NEST, NEST)
    return total, output_names(carried, _COLUMNS)


def _record(row: FileRow, answer: Answer, names: Mapping[str, str], parts: Mapping[str, str]) -> dict[str, Any]:
    carried = {names.get(name, name): value for name, value in row.carried.items()}
    record = {"line": row.line, **carried, "answer": answer.index}
    if not isinstance(done := answer.outcome, Completion):
        return record | {"error": str(done)}
    record |= {name: getattr(done, name) for name in _RESULTS}
    if done.logprobs is not None:
        record["logprobs"] = done.to_openai()["choices"][0]["logprobs"]
    if done.reasoning is not None:
        record[parts["reasoning"]] = done.reasoning
    has_tools = answer.row.params is not None and answer.row.params.tools is not None
    if has_tools or done.content != done.text:
        record[parts["content"]] = done.content
    if done.tool_calls:
        record[parts["tool_calls"]] = list(map(asdict, done.tool_calls))
    return record
