"""Files as Cog's command line treats them: `-i name=@file`, and the `data:` URL that it sends for one."""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

from cogmill.errors import InputError, brief

# The command line goes by a file's suffix, and calls it octet-stream if it knows none.
_TEXT_URL = re.compile(
    r"data:(?:text/[\w.+-]+|application/(?:jsonl?|x-ndjson|xml|x-sh|octet-stream))"
    r"(?:;charset=(?:utf-8|us-ascii|(?P<charset>[\w-]+)))?;base64,(?P<content>[a-z0-9+/]*={0,2})",
    re.IGNORECASE | re.ASCII,
)
# No value of these begins with @, so there it can only mean a file.
_NEVER_AT = ("messages", "json_schema", "choices", "grammar", "tools", "chat_template_kwargs", "stop_token_ids")


def from_data_url(name: str, value: Any) -> Any:
    """The text of a file that arrives as one whole `data:` URL. Any other value stays as it is."""
    url = isinstance(value, str) and _TEXT_URL.fullmatch(value)
    if not url or len(url["content"]) % 4:
        return value
    return decoded(name, base64.b64decode(url["content"]), url["charset"])


def named_file(text: str) -> Path | None:
    """The file that `@path` names, if there is such a file."""
    if text.startswith("@") and os.path.isfile(path := os.path.expanduser(text[1:])):  # noqa: PTH111, PTH113 - never raise
        return Path(path)
    return None


def from_file(name: str, text: str) -> str:
    """The text of the `named_file`, or else `text` itself."""
    if (file := named_file(text)) is not None:
        return decoded(name, file.read_bytes())
    if name in _NEVER_AT and text.startswith("@"):
        raise InputError(f"{name}={brief(text)}: there is no such file", name)
    return text


def decoded(name: str, content: bytes, encoding: str | None = None) -> str:
    """The text of a file that was given as `name`."""
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{name} was given a file that is not text ({error}); save it as UTF-8", name) from None
