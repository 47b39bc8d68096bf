"""From a prompt and its parameters to a `Request`. Bad input is refused here, once, on the caller's thread."""

import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from cogmill.adapters.served import ServedModel
from cogmill.engine.job import Job
from cogmill.engine.sampling import Sampling
from cogmill.errors import InputError
from cogmill.grammar import answers
from cogmill.grammar.constraints import Compiler, Constraint
from cogmill.params import Params, Prompt
from cogmill.runtimes.base import Runtime
from cogmill.text.answer.layout import Layout
from cogmill.text.answer.parser import Admits
from cogmill.text.chat.prompts import PromptEncoder, checked_ids, is_chat
from cogmill.text.tokenizers.length import too_long


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt that the model can answer. It keeps its adapter, and may be submitted any number of times.

    A batch holds all of its requests at once, so one holds neither weights nor a compiled grammar.
    """

    params: Params
    model: str  # the name that its answers bear
    served: ServedModel
    ids: Sequence[int]  # of the whole prompt
    prompt_tokens: int  # how many of them the model is given: token healing takes the last one back
    limit: int  # the length, with the prompt, at which an answer ends
    end_ids: frozenset[int]
    layout: Layout
    constraint: Callable[[], Constraint] | None  # gives the compiled grammar, which the compiler usually still has
    admits: Admits | None  # judges calls that the model wrote while no grammar held it
    echoed: str  # the text that `echo` puts first
    drops_space: bool  # the answer is a text of its own, which SentencePiece begins with a space
    salt: bytes | None  # what its cached pages depend on besides the tokens; None if it shares none

    @property
    def healed(self) -> bytes:
        """The end of the prompt that the answer's first token spells again."""
        return b"".join(map(self.served.tokenizer.printed, self.ids[self.prompt_tokens :]))

    def for_answer(self, index: int) -> Self:
        """The request for one of several answers to the prompt: seeds count up from the given one."""
        return replace(self, params=self.params.for_answer(index))

    def job(self) -> Job:
        """The engine's record of one answer. Its adapter may have to be read again for that."""
        params, served, tokenizer = self.params, self.served, self.served.tokenizer
        sampling = Sampling(
            params,
            seed=secrets.randbits(31) if params.seed is None else params.seed,  # Cog's command line reads int32
            end_ids=self.end_ids,
            vocabulary=min(served.vocabulary, len(tokenizer.pieces)),
            first_tokens=tokenizer.extensions(self.ids[-1]) if self.healed else None,
            constraint=None if self.constraint is None else self.constraint(),
            banned=self.layout.banned,
        )
        return Job(
            tokens=list(self.ids[: self.prompt_tokens]),
            limit=self.limit,
            end_ids=self.end_ids,
            salt=self.salt,
            sampling=sampling,
            adapter=served.index,
            lora=None if served.weights is None else served.weights(),
            vocabulary=served.vocabulary,
            prompt_output="scores" if _scores_prompt(params) else None,
        )


class Preparer:
    """Makes the requests for the base model, or for the model with one adapter."""

    def __init__(self, served: ServedModel, encoder: PromptEncoder, compiler: Compiler, runtime: Runtime) -> None:
        self.served, self.encoder = served, encoder
        self._compiler, self._runtime = compiler, runtime

    def prepare(self, prompt: Prompt, params: Params, model: str, now: datetime | None) -> Request:
        served, tokenizer, context = self.served, self.served.tokenizer, self._runtime.capacity.context
        if params.lora_scale != 1 and not served.scalable:
            message = f"lora_scale={params.lora_scale} cannot apply to {params.lora!r}, which replaces whole tensors"
            raise InputError(message, "lora_scale")
        checked_ids(list(params.logit_bias), served.vocabulary, "logit_bias")
        checked_ids(params.stop_token_ids, served.vocabulary, "stop_token_ids")
        ids = self.encoder.encode(prompt, served.vocabulary, context, params, now)
        if not ids:
            raise InputError("the prompt has no tokens, so there is nothing to continue", "prompt")
        if params.max_new_tokens and len(ids) == context:
            raise too_long(len(ids), context)

        length = len(ids)
        if params.token_healing and params.max_new_tokens and length > 1 and tokenizer.printed(ids[-1]):
            length -= 1
        end_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.encoder.end_ids)
        begins_text = is_chat(prompt) and not (params.echo or params.continue_final_message)
        layout = self.encoder.layout(prompt, ids, params)
        drops_space = tokenizer.adds_space and begins_text and layout.channel is None
        end_ids |= layout.end_ids
        layout, constraint, admits = answers.held(self._compiler, params, layout, end_ids, drops_space)
        kind = None if _scores_prompt(params) else self._runtime.prefix_kind(length)
        return Request(
            params=params,
            model=model,
            served=served,
            ids=array("i", ids),  # a list would take nine times the memory
            prompt_tokens=length,
            limit=max(length + 1, min(length + params.max_new_tokens, context)),
            end_ids=end_ids,
            layout=layout,
            constraint=constraint,
            admits=admits,
            echoed=self._text_of(prompt, ids) if params.echo else "",
            drops_space=drops_space,
            salt=None if kind is None else repr((served.digest, params.lora_scale, kind, params.cache_salt)).encode(),
        )

    def _text_of(self, prompt: Prompt, ids: list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self.served.tokenizer
        return tokenizer.decode(ids[1:] if ids[0] == tokenizer.bos_id else ids, special=True)


def _scores_prompt(params: Params) -> bool:
    return params.echo and params.logprobs is not None
