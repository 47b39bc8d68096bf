"""Rendering a model's chat template, which is untrusted code, in a process of its own."""

import json
from typing import Any

from cogmill import limits
from cogmill.errors import EngineError, InputError
from cogmill.text.chat import template_worker
from cogmill.workers.pool import WorkerError, Workers

CPU_SECONDS = 3
OUTPUT_LIMIT = 2 * limits.PROMPT_BYTES  # characters: the messages, and as much again for the template's own text


class Sandbox(Workers[dict[str, str]]):
    def __init__(self, mebibytes: int = 1024, most: int = 8) -> None:
        """Each of up to `most` processes may take that much memory."""
        super().__init__(template_worker.render, most=most, mebibytes=mebibytes)
        self._mebibytes = mebibytes

    def render(self, source: str, variables: dict[str, Any], limit: int = OUTPUT_LIMIT) -> str:
        request = json.dumps({"source": source, "variables": variables, "limit": limit})
        try:
            reply = self.call(request, self._mebibytes, cpu_seconds=CPU_SECONDS)
        except WorkerError as error:
            if not error.timed_out:
                message = f"the process that runs chat templates {error}; the next request starts another"
                raise EngineError(message) from None
            reply = {"error": f"it ran for more than {CPU_SECONDS} seconds"}
        if "error" in reply:
            raise InputError(f"the model's chat template failed on these messages: {reply['error']}", "messages")
        return reply["text"]
