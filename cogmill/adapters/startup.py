"""The adapters that were named at start, on their way through a runtime's checks."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from cogmill.adapters.files import AdapterFiles
from cogmill.errors import ModelError
from cogmill.options import LoadOptions
from cogmill.sources.locate import locate_adapter

log = logging.getLogger(__name__)
T = TypeVar("T")


class StartupAdapters:
    """With `skip_bad_loras`, an adapter that fails a check is logged and left out. Otherwise its error is raised."""

    def __init__(self, options: LoadOptions) -> None:
        self._skips, self._names = options.skip_bad_loras, list(options.loras)
        self.errors: dict[str, str] = {}
        self._files = self._each(lambda name: AdapterFiles(locate_adapter(options.loras[name], options)))

    @property
    def files(self) -> dict[str, AdapterFiles]:
        """The files of each adapter that is left, by name."""
        return {name: self._files[name] for name in self._names}

    def load(self, load: Callable[[Path], T]) -> dict[str, T]:
        """What `load` makes of each adapter that is left, by name."""
        return self._each(lambda name: load(self._files[name].path))

    def _each(self, load: Callable[[str], T]) -> dict[str, T]:
        loaded = {}
        for name in self._names:
            try:
                loaded[name] = load(name)
            except ModelError as error:
                if not self._skips:
                    raise
                log.error("The adapter %r is left out: %s", name, error)
                self.errors[name] = str(error)
        self._names = list(loaded)
        return loaded
