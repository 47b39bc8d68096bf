"""Which columns of a batch file are parameters, and what the others are called in the output."""

import difflib
import functools
import re
from collections.abc import Collection, Sequence
from itertools import islice

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.params import Params

# The parameters that a column may name by itself. No name may join them: users' files have columns of every name.
BARE = (
    *("prompt", "messages", "system_prompt", "prompt_template", "use_lora", "lora", "lora_scale"),
    *("max_new_tokens", "max_tokens", "min_new_tokens", "min_tokens", "stop", "stop_sequences", "seed"),
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "logprobs", "echo", "token_healing"),
    *("repetition_penalty", "repetition_range", "presence_penalty", "frequency_penalty"),
)
PROMPTS = ("prompt", "messages")
# All that `-i`, a `params` object or a `params.NAME` column may set.
PARAMETERS = tuple(
    name
    for name in dict.fromkeys((*Params.model_fields, *BARE, "enable_thinking", "replicate_weights"))
    if name not in PROMPTS
)
NEST = "params"
_PREFIX = f"{NEST}."
_SHOWN = 20  # names that a message lists


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def listed(names: Collection[str]) -> str:
    return ", ".join(map(brief, islice(names, _SHOWN))) + (", ..." if len(names) > _SHOWN else "")


def is_nested(column: str) -> bool:
    return plain(column).startswith(_PREFIX)


@functools.lru_cache(limits.COLUMNS)
def nearest_parameter(key: str) -> str | None:
    """The parameter that a key of `params` is, or is most likely a slip for. `json_schema.type` is part of one."""
    return _nearest(plain(key).partition(".")[0], PARAMETERS)


class Columns:
    """The names met so far in one file. Each is looked at once, however many rows have it.

    Those in `data` are never parameters, however they are spelt.
    """

    def __init__(self, parameters: Collection[str], data: Collection[str] = ()) -> None:
        self._parameters, self.data = parameters, set(map(plain, data))
        self.parameter: dict[str, str | None] = {}  # by column; None for one that is copied to the output
        self.resembles: dict[str, str] = {}  # the copied columns that are close to a parameter

    def fault(self, names: Sequence[str]) -> str | None:
        """What is wrong with the names of a header or of one row. Raises once the whole file has too many."""
        if len(names) > limits.COLUMNS:
            return f"it has {len(names):,} columns; the limit is {limits.COLUMNS:,}"
        for name in names:
            if name not in self.parameter:
                self._learn(name)
        seen, copied = set[str](), set[str]()  # apart, since `choices` may stand beside `params.choices`
        for name in names:
            parameter = self.parameter[name]
            if parameter in seen if parameter else name in copied:
                return f"{brief(parameter or name)} is given twice"
            if name in self.resembles and (is_nested(name) or _is_slip(plain(name), self.resembles[name])):
                return f"{brief(name)} is not a parameter; did you mean {self.resembles[name]!r}?"
            (seen if parameter else copied).add(parameter or name)
        return None

    def _learn(self, name: str) -> None:
        if len(self.parameter) == limits.COLUMNS:
            raise InputError(f"the rows have more than the limit of {limits.COLUMNS:,} columns between them")
        spelt, self.parameter[name] = plain(name), None
        if spelt in self.data:
            return
        prefix, key = (_PREFIX, spelt.removeprefix(_PREFIX)) if is_nested(name) else ("", spelt)
        close = nearest_parameter(key) if prefix else _nearest(key, self._parameters)
        if close == key:
            self.parameter[name] = close
        elif close:
            self.resembles[name] = prefix + close


def _nearest(name: str, parameters: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name[:99], parameters, 1, 0.85)), None)


def _is_slip(name: str, parameter: str) -> bool:
    """One slip inside a long name makes no word. Near a short name (`speed`) or at an end (`temperatura`), it may."""
    inside = (name[0], name[-1]) == (parameter[0], parameter[-1]) and abs(len(name) - len(parameter)) <= 1
    return len(parameter) >= 10 and inside and difflib.SequenceMatcher(None, name, parameter).ratio() >= 0.9


def output_names(columns: Collection[str], others: Collection[str], prefix: str = "input_") -> dict[str, str]:
    """A column keeps its name. If one of the others has it, it takes `prefix` in front until it is like no other."""
    taken, names = {*columns, *others}, {}
    for column in columns:
        name = column
        while column in others and name in taken:
            name = prefix + name
        taken.add(name)
        names[column] = name
    return names
