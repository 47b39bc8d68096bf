"""The engines behind one address, for the routes that concern them all."""

import asyncio

from cogmill.llm import LLM
from cogmill.serving.http.metrics import Metrics


class Replicas:
    """A plain server has one engine. Under Ray, a subclass reaches the others."""

    behind_proxy = False  # one that puts the request's id on the reply
    is_alone = True  # so each request reaches the engine that answered the one before

    def __init__(self, llm: LLM) -> None:
        self.llm, self.metrics = llm, Metrics(llm)

    async def catch_up(self) -> None:
        """The server calls this before each request, so that an engine that has just started has all adapters."""

    async def add_lora(self, name: str, source: str) -> None:
        await asyncio.to_thread(self.llm.add_lora, name, source)

    async def remove_lora(self, name: str) -> None:
        await asyncio.to_thread(self.llm.remove_lora, name)

    async def metrics_text(self) -> bytes:
        return self.metrics.text()
