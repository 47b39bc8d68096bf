"""What a replica shares with the others: adapters that come and go, and metrics.

An update goes into the shared state with the adapter's files, and every replica is told to follow it. If one cannot,
the entry is undone. So a replica that starts later gets the same bytes, whatever has become of their source.
"""

import asyncio
import contextlib
import functools
import logging
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException

from cogmill.adapters.files import adapter_stamps
from cogmill.errors import CogmillError, InputError
from cogmill.llm import LLM
from cogmill.serving.http.errors import UnavailableError
from cogmill.serving.http.metrics import Values
from cogmill.serving.http.replicas import Replicas
from cogmill.serving.ray import shared_state
from cogmill.sources.locate import locate_adapter

log = logging.getLogger(__name__)

_LOAD_SECONDS = 600
_ANSWER_SECONDS = 5


class RayReplicas(Replicas):
    """Other replicas call `follow` and `report` through methods of the same names on `Replica`."""

    behind_proxy, is_alone = True, False

    def __init__(self, llm: LLM, *, updates: bool) -> None:
        super().__init__(llm)
        self._updates, self._caught_up, self._at_start = updates, not updates, dict(llm.loras)
        self._applied: shared_state.Changes = {}
        self._folders: dict[str, tempfile.TemporaryDirectory[str]] = {}  # each goes when it is let go of
        self._following = threading.Lock()
        self.faults: dict[str, str] = {}  # by adapter, why this replica differs from the shared state

    async def catch_up(self) -> None:
        """An update that came after this replica's start, but before Ray listed it, was not sent here."""
        if not self._caught_up:
            await asyncio.to_thread(self.follow)
            self._caught_up = True

    async def add_lora(self, name: str, source: str) -> None:
        await asyncio.to_thread(lambda: self._publish(name, self._checked_files(source)))

    async def remove_lora(self, name: str) -> None:
        await asyncio.to_thread(self._publish, name, None)

    async def metrics_text(self) -> bytes:
        return self.metrics.text(await asyncio.to_thread(self._totals))

    def follow(self) -> dict[str, str]:
        """Give this replica the adapters of the shared state, and return the `faults`."""
        if not self._updates:
            return {}
        with self._following:
            wanted, faults = _ask_state("changes"), {}
            for name in wanted.keys() | self._applied.keys():
                if wanted.get(name, ...) != self._applied.get(name, ...):
                    try:
                        self._apply(name, wanted)
                    except (CogmillError, OSError, RayError) as error:
                        log.error("This replica cannot update the adapter %r: %s", name, error)
                        faults[name] = str(error)
            self.faults = faults
        return faults

    def follow_in_background(self) -> None:
        """This catches an update whose replica died before it had told the others."""

        def follow() -> None:
            with contextlib.suppress(UnavailableError):  # Ray is replacing the shared state
                self.follow()

        if self._updates and not self._following.locked():
            threading.Thread(target=follow, name="cogmill-follow", daemon=True).start()

    def report(self) -> tuple[str, Values, Values]:
        return serve.get_replica_context().replica_id.unique_id, *self.metrics.values()

    def remove_files(self) -> None:
        self._folders.clear()

    def _apply(self, name: str, wanted: shared_state.Changes) -> None:
        if wanted.get(name) is not None:
            folder = tempfile.TemporaryDirectory(prefix="cogmill-lora-")
            files = ray.get(wanted[name], timeout=_LOAD_SECONDS)
            for file, content in files.items():
                Path(folder.name, file).parent.mkdir(exist_ok=True)
                Path(folder.name, file).write_bytes(content)
            self.llm.add_lora(name, Path(folder.name, next(iter(files))))
            self._folders[name] = folder
        else:
            if name not in wanted and name in self._at_start:  # its update was undone
                self.llm.add_lora(name, self._at_start[name])
            elif name in self.llm.loras:
                self.llm.remove_lora(name)
            self._folders.pop(name, None)
        if name in wanted:
            self._applied[name] = wanted[name]
        else:
            del self._applied[name]

    def _checked_files(self, source: str) -> dict[str, bytes]:
        """An adapter's files by name, the weights first. It is tried here, so that a bad one is never shared."""
        path = locate_adapter(source, self.llm.options)
        with self.llm.borrow_lora(path):
            files = [stamp.path for stamp in adapter_stamps(path).values()]
            return {str(file.relative_to(files[0].parent)): file.read_bytes() for file in files}

    def _publish(self, name: str, files: dict[str, bytes] | None) -> None:
        made = _ask_state("change", name, files, seconds=_LOAD_SECONDS)
        try:
            for outcome in self._broadcast("follow", _LOAD_SECONDS):
                if isinstance(outcome, ActorDiedError):  # its successor starts from the shared state
                    continue
                if isinstance(outcome, Exception):
                    raise UnavailableError(f"nothing was changed, since a replica did not answer: {_reason(outcome)}")
                if name in outcome:
                    raise InputError(f"nothing was changed, since a replica refused: {outcome[name]}", "lora_name")
        except CogmillError:
            _ask_state("undo", name, made)
            self._broadcast("follow", _LOAD_SECONDS)
            raise

    def _totals(self) -> Values:
        reports = [report for report in self._broadcast("report", _ANSWER_SECONDS) if not isinstance(report, Exception)]
        gauges = Counter[tuple[str, ...]]()
        for _, _, values in reports:
            gauges.update(values)
        return {**_ask_state("totals", {replica: counts for replica, counts, _ in reports}), **gauges}

    def _broadcast(self, method: str, seconds: float) -> list[Any]:
        """Each running replica's result or exception, this one's among them."""
        with _ray_errors():
            return list(self._handle.broadcast(method).results(timeout_s=seconds, return_exceptions=True))

    @functools.cached_property
    def _handle(self) -> Any:
        here = serve.get_replica_context()
        return serve.get_deployment_handle(here.deployment, here.app_name)


def _ask_state(method: str, *arguments: object, seconds: float = _ANSWER_SECONDS) -> Any:
    with _ray_errors():
        state = serve.get_deployment_actor(shared_state.NAME)  # each time, since Ray may have replaced it
        return ray.get(getattr(state, method).remote(*arguments), timeout=seconds)


@contextlib.contextmanager
def _ray_errors() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException, TimeoutError, ValueError) as error:  # the last is for an actor that is missing
        raise UnavailableError(f"the other replicas cannot be reached: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return last_line(str(error)) or type(error).__name__


def last_line(report: str) -> str:
    """Ray's reports end with a traceback."""
    return report.strip().rpartition("\n")[2]
