"""From a prompt and its parameters to the engine's job. Bad input is refused here, on the caller's thread."""

import secrets
from collections.abc import Sequence

from cogmill.engine.job import Job
from cogmill.errors import InputError
from cogmill.request import Params, Prompt
from cogmill.runtimes.base import Runtime, ServedModel
from cogmill.sampling import Sampling
from cogmill.stream import Source
from cogmill.text.length import too_long
from cogmill.text.prompts import PromptEncoder, checked_ids, is_chat
from cogmill.text.sandbox import Sandbox
from cogmill.text.tokenizer import Tokenizer


class Preparer:
    """For one tokenizer, which the base model and most adapters share."""

    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox, runtime: Runtime) -> None:
        self.tokenizer, self.encoder = tokenizer, PromptEncoder(tokenizer, sandbox)
        self._runtime, self._context = runtime, runtime.capacity.context

    def checked(self, served: ServedModel, prompt: Prompt, params: Params, known: Sequence[int] | None) -> list[int]:
        """The ids of a request that this model can take."""
        if params.lora_scale != 1 and not served.scalable:
            message = f"lora_scale={params.lora_scale} cannot apply to {params.lora!r}, which replaces whole tensors"
            raise InputError(message, "lora_scale")
        checked_ids(list(params.logit_bias), served.vocabulary, "logit_bias")
        ids = self.encoder.encode(prompt if known is None else list(known), served.vocabulary, self._context, params)
        if not ids:
            raise InputError("the prompt has no tokens, so there is nothing to continue", "prompt")
        if len(ids) + min(params.max_new_tokens, 1) > self._context:
            raise too_long(len(ids), self._context)
        return ids

    def prepare(
        self,
        served: ServedModel,
        prompt: Prompt,
        params: Params,
        known: Sequence[int] | None,
        model: str,
        owner: object,
    ) -> tuple[Job, Source]:
        ids, tokenizer, end_ids = self.checked(served, prompt, params, known), self.tokenizer, self.encoder.end_ids
        text = ""
        if params.echo:
            text = (
                prompt if isinstance(prompt, str) else tokenizer.decode(ids[ids[0] == tokenizer.bos_id :], special=True)
            )
        heals = params.token_healing and params.max_new_tokens and len(ids) > 1
        healed = tokenizer.printed(ids[-1]) if heals else b""
        first_tokens = tokenizer.extensions(ids.pop()) if healed else None

        seed = secrets.randbits(31) if params.seed is None else params.seed  # Cog's command line reads int32
        scored = params.echo and params.logprobs is not None
        kind = None if scored else self._runtime.prefix_kind(len(ids))
        job = Job(
            tokens=ids,
            limit=max(len(ids) + 1, min(len(ids) + params.max_new_tokens, self._context)),
            end_ids=end_ids,
            salt=None if kind is None else repr((served.digest, params.lora_scale, kind)).encode(),
            sampling=Sampling(params, seed, end_ids, min(served.vocabulary, len(tokenizer.pieces)), first_tokens),
            adapter=served.index,
            lora=None if served.weights is None else served.weights(),
            vocabulary=served.vocabulary,
            prompt_output="scores" if scored else None,
        )
        drops_space = tokenizer.adds_space and is_chat(prompt) and not params.echo
        return job, Source(model, tokenizer, text, len(healed), owner, drops_space)
