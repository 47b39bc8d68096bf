"""From a prompt and its parameters to the engine's job. Bad input is refused here, on the caller's thread."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from cogmill.engine.job import Job
from cogmill.engine.sampling import Sampling
from cogmill.errors import InputError
from cogmill.grammar import calls, grammars
from cogmill.grammar.constraints import Compiler, Constraint
from cogmill.grammar.markers import Thoughts, Trigger
from cogmill.params import Params, Prompt
from cogmill.result import Completion
from cogmill.runtimes.base import Runtime, ServedModel
from cogmill.stream import Source
from cogmill.text.answer.layout import Layout
from cogmill.text.answer.parser import split_thoughts
from cogmill.text.chat.prompts import PromptEncoder, checked_ids, is_chat
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.decoder import Decoder
from cogmill.text.tokenizers.length import too_long


class _Plan(NamedTuple):
    ids: list[int]
    end_ids: frozenset[int]
    drops_space: bool
    layout: Layout
    constraint: Constraint | None


class Preparer:
    """For one tokenizer, which the base model and most adapters share."""

    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox, compiler: Compiler, runtime: Runtime) -> None:
        self.tokenizer, self.encoder = tokenizer, PromptEncoder(tokenizer, sandbox)
        self._runtime, self._context = runtime, runtime.capacity.context
        self._compiler = compiler

    def checked(self, served: ServedModel, prompt: Prompt, params: Params, known: Sequence[int] | None) -> list[int]:
        """The ids of a request that this model can take."""
        return self._plan(served, prompt, params, known).ids

    def prepare(
        self,
        served: ServedModel,
        prompt: Prompt,
        params: Params,
        known: Sequence[int] | None,
        model: str,
        owner: object,
    ) -> tuple[Job, Source]:
        ids, end_ids, drops_space, layout, constraint = self._plan(served, prompt, params, known)
        text, tokenizer = "", self.tokenizer
        if params.echo:
            text = (
                prompt if isinstance(prompt, str) else tokenizer.decode(ids[ids[0] == tokenizer.bos_id :], special=True)
            )
        healed = self._healed(ids, params)
        first_tokens = tokenizer.extensions(ids.pop()) if healed else None

        seed = secrets.randbits(31) if params.seed is None else params.seed  # Cog's command line reads int32
        scored = params.echo and params.logprobs is not None
        kind = None if scored else self._runtime.prefix_kind(len(ids))
        vocabulary = min(served.vocabulary, len(tokenizer.pieces))
        job = Job(
            tokens=ids,
            limit=max(len(ids) + 1, min(len(ids) + params.max_new_tokens, self._context)),
            end_ids=end_ids,
            salt=None if kind is None else repr((served.digest, params.lora_scale, kind, params.cache_salt)).encode(),
            sampling=Sampling(params, seed, end_ids, vocabulary, first_tokens, constraint, layout.banned),
            adapter=served.index,
            lora=None if served.weights is None else served.weights(),
            vocabulary=served.vocabulary,
            prompt_output="scores" if scored else None,
        )
        has_parts = (layout.thoughts is not None or layout.calls is not None) and not params.echo
        return job, Source(model, tokenizer, text, len(healed), owner, drops_space, layout if has_parts else None)

    def with_thoughts(self, stored: Completion, prompt: Prompt, params: Params, ids: Sequence[int]) -> Completion:
        if stored.reasoning_tokens or params.echo or params.tools is not None:
            return stored
        if (layout := self.encoder.layout(prompt, ids, params)).thoughts is None:
            return stored
        return split_thoughts(stored, layout, Decoder(self.tokenizer, len(self._healed(ids, params))))

    def _healed(self, ids: Sequence[int], params: Params) -> bytes:
        """The end of the prompt that the answer's first token spells again."""
        heals = params.token_healing and params.max_new_tokens and len(ids) > 1
        return self.tokenizer.printed(ids[-1]) if heals else b""

    def _plan(self, served: ServedModel, prompt: Prompt, params: Params, known: Sequence[int] | None) -> _Plan:
        if params.lora_scale != 1 and not served.scalable:
            message = f"lora_scale={params.lora_scale} cannot apply to {params.lora!r}, which replaces whole tensors"
            raise InputError(message, "lora_scale")
        checked_ids(list(params.logit_bias), served.vocabulary, "logit_bias")
        checked_ids(params.stop_token_ids, served.vocabulary, "stop_token_ids")
        if known is None:
            ids = self.encoder.encode(prompt, served.vocabulary, self._context, params)
        else:
            ids = self.encoder.encode(list(known), served.vocabulary, self._context)
        if not ids:
            raise InputError("the prompt has no tokens, so there is nothing to continue", "prompt")
        if len(ids) + min(params.max_new_tokens, 1) > self._context:
            raise too_long(len(ids), self._context)

        end_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.encoder.end_ids)
        begins_text = is_chat(prompt) and not (params.echo or params.continue_final_message)
        drops_space, layout = self.tokenizer.adds_space and begins_text, self.encoder.layout(prompt, ids, params)
        grammar, triggers, constraint = grammars.of(params), list[Trigger](), None
        if layout.calls is not None:
            grammar, family = calls.grammar_of(layout.calls, layout, grammar), layout.calls.family
            if not layout.constrained:
                triggers = [Trigger(layout.marker(text), at_start=family.bare) for text in family.triggers]
        if grammar is not None:
            thoughts = None
            if layout.thoughts is not None:
                opening, closing = map(layout.marker, layout.thoughts)
                thoughts = Thoughts(opening, closing, layout.opened)
            constraint = self._compiler.compile(grammar, params, end_ids, thoughts, triggers, drops_space)
        return _Plan(ids, end_ids, drops_space, layout, constraint)
