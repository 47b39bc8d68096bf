"""Rendering a model's chat template, which is untrusted code, in a process of its own."""

import json
import signal
from typing import Any

from cogmill import limits
from cogmill.errors import EngineError, InputError
from cogmill.text.chat import template_worker
from cogmill.workers import LineWorkers

OUTPUT_LIMIT = 2 * limits.PROMPT_BYTES  # characters: the messages, and as much again for the template's own text


class Sandbox(LineWorkers):
    def __init__(self, mebibytes: int = 1024, most: int = 8) -> None:
        """Each of up to `most` processes may take that much memory."""
        super().__init__(template_worker.__file__, str(mebibytes), most=most)

    def render(self, source: str, variables: dict[str, Any], limit: int = OUTPUT_LIMIT) -> str:
        answer = self.ask(json.dumps({"source": source, "variables": variables, "limit": limit}).encode())
        if isinstance(answer, bytes):
            reply = json.loads(answer)
        elif answer == -signal.SIGPROF:
            reply = {"error": f"it ran for more than {template_worker.CPU_SECONDS} seconds"}
        else:
            cause = f"was killed by signal {-answer}" if answer < 0 else f"exited with status {answer}"
            raise EngineError(f"the process that runs chat templates {cause}; the next request starts another")
        if "error" in reply:
            raise InputError(f"the model's chat template failed on these messages: {reply['error']}", "messages")
        return str(reply["text"])
