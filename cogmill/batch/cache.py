"""Finished answers in an SQLite file, which several processes may share.

Format 1, marked by `application_id` and `user_version`:

    answers(key, completion)            key: SHA-256 of the model, the prompt and the parameters; completion: JSON
    digests(path, stamp, digest)        the SHA-256 of each model file, kept for as long as its size and times hold

A completion has `reasoning`, `reasoning_tokens`, `content` and `tool_calls` only where they add to its text.
"""

import dataclasses
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cogmill.errors import InputError
from cogmill.result import Completion, TokenLogprob, ToolCall

FORMAT = 1
_APPLICATION = int.from_bytes(b"cogm")


class AnswerCache:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        with self._explained():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def close(self) -> None:
        self._db.close()

    def get(self, key: bytes) -> Completion | None:
        with self._explained():
            row = self._db.execute("SELECT completion FROM answers WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        fields = json.loads(row[0])
        logprobs, fields["tool_calls"] = fields.pop("logprobs"), [ToolCall(**c) for c in fields.get("tool_calls", ())]
        return Completion(**fields, logprobs=None if logprobs is None else [_logprob(entry) for entry in logprobs])

    def put(self, key: bytes, completion: Completion) -> None:
        fields = dataclasses.asdict(completion)
        del fields["steps"], fields["cached_tokens"], fields["stop_string"]  # which format 1 does not hold
        implied = {"reasoning": None, "reasoning_tokens": 0, "content": completion.text, "tool_calls": list[ToolCall]()}
        kept = {name: value for name, value in fields.items() if name not in implied or value != implied[name]}
        text = json.dumps(kept, default=bytes.hex)
        with self._explained():
            self._db.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", (key, text))

    def digest(self, file: Path) -> str:
        """A file's identity is its content, so a copy keeps its answers and a file changed in place loses them."""
        facts, path = file.stat(), os.fsencode(file.resolve())
        stamp = f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        with self._explained():
            row = self._db.execute("SELECT digest FROM digests WHERE path = ? AND stamp = ?", (path, stamp)).fetchone()
            if row is None:
                with file.open("rb") as content:
                    row = (hashlib.file_digest(content, "sha256").hexdigest(),)
                self._db.execute("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", (path, stamp, row[0]))
        return str(row[0])

    def _open(self) -> None:
        db = self._db
        db.execute("BEGIN IMMEDIATE")
        (application,), (version,) = (db.execute(f"PRAGMA {n}").fetchone() for n in ("application_id", "user_version"))
        if application == 0 and db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            db.execute("CREATE TABLE answers (key BLOB PRIMARY KEY, completion TEXT NOT NULL)")
            db.execute("CREATE TABLE digests (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, digest TEXT NOT NULL)")
            db.execute(f"PRAGMA application_id = {_APPLICATION}")
            db.execute(f"PRAGMA user_version = {FORMAT}")
        elif application != _APPLICATION:
            raise InputError(f"cache={str(self._path)!r} is another program's database; it was left as it is", "cache")
        elif version != FORMAT:
            raise InputError(
                f"cache={str(self._path)!r} has format {version}, and this cogmill reads {FORMAT}", "cache"
            )
        db.execute("COMMIT")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"cache={str(self._path)!r} cannot be used: {error}", "cache") from None


def _logprob(entry: dict[str, Any]) -> TokenLogprob:
    entry.update(piece=bytes.fromhex(entry["piece"]), top=tuple(map(_logprob, entry["top"])))
    return TokenLogprob(**entry)
