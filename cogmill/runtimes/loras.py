"""The adapters that were named at start, on their way through a runtime's checks."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from cogmill.errors import ModelError
from cogmill.options import LoadOptions
from cogmill.sources.locate import locate_adapter

log = logging.getLogger(__name__)
T = TypeVar("T")


class Loras:
    """With `skip_bad_loras`, one that fails a check is logged and left out. Otherwise its error is raised."""

    def __init__(self, options: LoadOptions) -> None:
        self._skips = options.skip_bad_loras
        self.errors: dict[str, str] = {}
        self.paths = {name: Path(where) for name, where in options.loras.items()}
        self.paths = self._each(lambda name: locate_adapter(options.loras[name], options))

    def load(self, load: Callable[[Path], T]) -> dict[str, T]:
        """What `load` makes of each adapter that is left, by name."""
        return self._each(lambda name: load(self.paths[name]))

    def _each(self, load: Callable[[str], T]) -> dict[str, T]:
        loaded = {}
        for name in list(self.paths):
            try:
                loaded[name] = load(name)
            except ModelError as error:
                if not self._skips:
                    raise
                log.error("The adapter %r is left out: %s", name, error)
                self.errors[name] = str(error)
                del self.paths[name]
        return loaded
