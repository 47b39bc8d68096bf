"""The worker in which chat templates run.

Jinja's sandbox keeps a template away from Python's objects, but not from time and memory: `'a'.center(10**10)` and
nested loops pass it. Limits on a process cover every such case. This file imports nothing of cogmill.
"""

import contextlib
import gc
import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """transformers' `{% generation %}` block, which only marks text for training."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


@lru_cache(maxsize=32)
def _compiled(source: str) -> Template:
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], limit: int) -> str:
    now = datetime.fromisoformat(variables["strftime_now"]) if "strftime_now" in variables else datetime.now()
    parts, length = [], 0
    for part in _compiled(source).generate(variables | {"strftime_now": lambda form: now.strftime(form)}):
        parts.append(part)
        if (length := length + len(part)) > limit:
            _refuse(f"its output passed the limit of {limit:,} characters")
    return "".join(parts)


def _render_with_room(request: dict[str, Any]) -> str:
    """The templates that are kept can have large constants, and another must not fail for those."""
    with contextlib.suppress(MemoryError):
        return _render(**request)
    _compiled.cache_clear()
    gc.collect()
    return _render(**request)


def render(request: str, mebibytes: int) -> dict[str, str]:
    """The `text`, or an `error`. The request is JSON, so that a template meets no object but plain data."""
    try:
        return {"text": _render_with_room(json.loads(request))}
    except MemoryError:
        return {"error": f"it needed more than {mebibytes} MiB"}
    except Exception as error:
        return {"error": str(error)[:500]}
