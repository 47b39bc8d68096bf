"""Finished answers in an SQLite file, which several processes may share.

Format 2, marked by `application_id` and `user_version`:

    answers(key, completion)        key: the request's SHA-256, then the runtime, device and context as text;
                                    completion: a `Record` as JSON
    digests(path, stamp, digest)    the SHA-256 of each model file, kept for as long as its size and times hold
    pins(name, value)               what the first run settled for all later ones, such as the templates' date

A file that began in format 1 keeps those rows in `answers`, where their keys are a SHA-256 alone. See `format1`.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from cogmill.errors import InputError
from cogmill.formats.identity import Stamp, sha256_of
from cogmill.result import Completion

FORMAT = 2
_APPLICATION = int.from_bytes(b"cogm")


class Conditions(NamedTuple):
    """What we chose for a run, unless the user did. No key holds these, so a later choice orphans no answer."""

    runtime: str
    device: str
    context: int


class Record(NamedTuple):
    """An answer as the model gave it. Its text is made again each time that it is read."""

    conditions: Conditions
    seed: int
    tokens: list[int]  # those that were drawn
    # With `logprobs`, each scored token's own and its alternatives': first the prompt's, if it is echoed.
    scores: list[tuple[float, list[tuple[int, float]]]]

    @classmethod
    def of(cls, done: Completion, conditions: Conditions) -> Self:
        scores = [
            (token.logprob, [(other.id, other.logprob or 0.0) for other in token.top])
            for token in done.logprobs or ()
            if token.logprob is not None
        ]
        return cls(conditions, done.seed, done.token_ids[len(done.token_ids) - done.completion_tokens :], scores)


class AnswerCache:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path = Path(path).expanduser()
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            try:
                self._open()
                self.has_format1 = self._pin("began in format") == "1"
            except BaseException:
                self._db.close()
                raise

    def close(self) -> None:
        self._db.close()

    def get(self, key: bytes) -> list[Record]:
        """The answers to a request, one for each set of conditions that it was run under, with the newest first."""
        query = "SELECT completion FROM answers WHERE key > ? AND key < ? ORDER BY rowid DESC"
        with self._explained():
            rows = self._db.execute(query, (key, key + b"\xff")).fetchall()
        stored = [json.loads(text) for (text,) in rows]
        return [Record(**fields | {"conditions": Conditions(*fields["conditions"])}) for fields in stored]

    def put(self, key: bytes, record: Record) -> None:
        row = key + json.dumps(record.conditions).encode(), json.dumps(record._asdict())
        with self._explained():
            self._db.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", row)

    def format1_row(self, key: bytes) -> str | None:
        with self._explained():
            row = self._db.execute("SELECT completion FROM answers WHERE key = ?", (key,)).fetchone()
        return None if row is None else str(row[0])

    def pinned(self, name: str, value: str) -> str:
        """The value that was first given under this name, by any run."""
        with self._explained():
            if self._pin(name) is None:
                self._db.execute("INSERT OR IGNORE INTO pins VALUES (?, ?)", (name, value))
            return str(self._pin(name))

    def digest(self, stamp: Stamp) -> str:
        """A file's identity is its content, so a copy keeps its answers and a file changed in place loses them."""
        known = os.fsencode(stamp.path.resolve()), stamp.facts
        with self._explained():
            row = self._db.execute("SELECT digest FROM digests WHERE path = ? AND stamp = ?", known).fetchone()
            if row is None:
                row = (sha256_of(stamp.path),)
                self._db.execute("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", (*known, *row))
        return str(row[0])

    def _pin(self, name: str) -> str | None:
        row = self._db.execute("SELECT value FROM pins WHERE name = ?", (name,)).fetchone()
        return None if row is None else str(row[0])

    def _open(self) -> None:
        db = self._db
        db.execute("BEGIN IMMEDIATE")
        (application,), (version,) = (db.execute(f"PRAGMA {n}").fetchone() for n in ("application_id", "user_version"))
        if application == 0 and db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            db.execute("CREATE TABLE answers (key BLOB PRIMARY KEY, completion TEXT NOT NULL)")
            db.execute("CREATE TABLE digests (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, digest TEXT NOT NULL)")
            db.execute(f"PRAGMA application_id = {_APPLICATION}")
            self._complete(began_in=FORMAT)
        elif application != _APPLICATION:
            raise InputError(f"cache={str(self._path)!r} is another program's database; it was left as it is", "cache")
        elif version == 1:
            self._complete(began_in=1)
        elif version != FORMAT:
            message = f"cache={str(self._path)!r} has format {version}, and this cogmill reads up to {FORMAT}"
            raise InputError(message, "cache")
        db.execute("COMMIT")

    def _complete(self, began_in: int) -> None:
        self._db.execute("CREATE TABLE pins (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
        self._db.execute("INSERT INTO pins VALUES ('began in format', ?)", (str(began_in),))
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"cache={str(self._path)!r} cannot be used: {error}", "cache") from None
