"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, in vLLM's shape."""

import asyncio
from typing import TYPE_CHECKING, Any, NamedTuple

from cogmill import limits
from cogmill.errors import InputError, ModelError, brief, printable
from cogmill.serving.dialects.fields import Fields, flag
from cogmill.serving.http.errors import UnknownModelError

if TYPE_CHECKING:
    from cogmill.serving.http.replicas import Replicas

_LOAD = Fields(("lora_name", "lora_path", "load_inplace"))
_UNLOAD = Fields(("lora_name",), ("lora_int_id",))
_LONGEST = {"lora_name": 256, "lora_path": 8192}


class Update(NamedTuple):
    name: str
    source: str | None  # None unloads it
    replaces: bool = False


def parse_load(body: Any) -> Update:
    fields = _LOAD.read(body)
    return Update(_line(fields, "lora_name"), _line(fields, "lora_path"), flag(fields, "load_inplace"))


def parse_unload(body: Any) -> Update:
    return Update(_line(_UNLOAD.read(body), "lora_name"), None)


class Updater:
    """The updater takes one update at a time, so that a name is still free when its adapter has been fetched."""

    def __init__(self, replicas: "Replicas", base: str) -> None:
        self._replicas, self._base, self._turn = replicas, base, asyncio.Lock()

    async def apply(self, update: Update) -> str:
        """vLLM's words for what was done. An update runs to its end, even if its client leaves."""
        await asyncio.shield(self._apply(*update))
        return f"Success: LoRA adapter '{update.name}' {'added' if update.source else 'removed'} successfully."

    async def _apply(self, name: str, source: str | None, replaces: bool) -> None:
        if name == self._base:
            raise InputError(f"lora_name={brief(name)} is the name of the model itself", "lora_name")
        async with self._turn:
            loaded = name in self._replicas.llm.loras
            if source is None and not loaded:
                raise UnknownModelError(f"lora_name={brief(name)} is not loaded", "lora_name")
            if source is not None and loaded and not replaces:
                raise InputError(f"lora_name={brief(name)} is already loaded; load_inplace replaces it", "lora_name")
            try:
                await (self._replicas.remove_lora(name) if source is None else self._replicas.add_lora(name, source))
            except ModelError as error:
                raise InputError(str(error), "lora_path") from None


def _line(fields: dict[str, Any], name: str) -> str:
    """A field that is one line of text. Its value stays out of the message, since a URL may be signed."""
    if not isinstance(text := fields.get(name), str) or not text.strip() or printable(text) != text:
        raise InputError(f"{name} should be one line of text", name)
    limits.check(len(text), _LONGEST[name], "characters", name)
    return text
