"""`cogmill chat`: a conversation in the terminal."""

import io
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import typer

import cogmill
from cogmill.cli.flags import Inputs, with_load_options
from cogmill.errors import CogmillError, InputError, brief
from cogmill.inputs import schema
from cogmill.inputs.translate import ALIASES, DEFAULT_ADAPTER, DEFAULT_PROMPT, params_of
from cogmill.params import Params
from cogmill.text.chat.messages import checked_messages

if TYPE_CHECKING:
    from cogmill.llm import LLM

EXAMPLES = ["-i use_lora=true -i system_prompt='Be brief.'", "--model owner/adapter"]

_HELP = """/lora NAME       use an adapter: a loaded one, a folder, an archive or a Hub id
/lora off        use the base model
/set NAME=VALUE  change an input, as -i does
/compare         answer the last turn with and without the adapter, under one seed
/reset           forget the conversation
/exit            end the chat, as Ctrl-D does
Ctrl-C stops an answer. To send text that looks like a command, begin it with a space."""
_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)
_CHOOSE_ADAPTER = ("use_lora", "lora", "replicate_weights")
_MAKE_PROMPT = ("prompt", "messages", "prompt_template")
_OTHER_NAME = ALIASES | {name: alias for alias, name in ALIASES.items()}


@with_load_options
def run(flags: dict[str, Any], inputs: Inputs = None) -> None:
    """Talk to a model, and try adapters on it. /help lists the commands. From a pipe, each line is a turn."""
    from cogmill.inputs.startup import cog_options, with_named_adapter
    from cogmill.serving.predict import Predictor

    properties = schema.input_properties(Predictor.predict)
    values, options = schema.parse_inputs(inputs or [], properties), cog_options(flags)
    lora = params_of(values, list(options["loras"])).lora  # a mistake should not wait for the model
    options, own_name = with_named_adapter(options)
    if values["prompt_template"]:
        raise InputError("prompt_template has no place in a chat, which uses the chat template", "prompt_template")
    with cogmill.LLM(**options) as llm:
        chat = Chat(llm, values, properties)
        chat.use(values["replicate_weights"] or (own_name if lora == DEFAULT_ADAPTER else lora) or "off")
        chat.begin("" if values["prompt"] == DEFAULT_PROMPT else values["prompt"])
        for line in _typed_lines(chat) if sys.stdin.isatty() else _piped_lines():
            try:
                chat.take(line.rstrip("\r\n"))
            except CogmillError as error:
                if not sys.stdin.isatty() or not llm.healthy:  # a script's next lines count on this one
                    raise
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                _note("Stopped.")


class Chat:
    """The conversation so far, and the inputs and the adapter that its next answer will have."""

    def __init__(self, llm: "LLM", inputs: Mapping[str, Any], properties: dict[str, dict[str, Any]]) -> None:
        self._llm, self._properties = llm, properties
        self._inputs = {name: value for name, value in inputs.items() if name not in _CHOOSE_ADAPTER}
        self._messages: list[Any] = checked_messages(inputs["messages"] or ())
        self._seed: int | None = None  # of the last answer
        self._names: dict[str, str] = {}  # of the adapters that were added here, by location
        self.lora: str | None = None

    def use(self, source: str) -> None:
        """Choose an adapter by its name or its location, or none with "off"."""
        from cogmill.sources.locate import name_of

        if source == "off":
            self.lora = None
        elif source in self._llm.loras or source in self._llm.lora_errors:
            self._llm.served(source)  # which raises the reason if it was left out
            self.lora = source
        else:
            name = self._names.get(source) or self._free_name(name_of(source))
            self._llm.add_lora(name, source)
            self.lora = self._names[source] = name

    def _free_name(self, stem: str) -> str:
        """Two training runs often end in folders of one name."""
        names = chain([stem], (f"{stem}-{n}" for n in count(2)))
        return next(name for name in names if name not in self._llm.loras)

    def begin(self, prompt: str) -> None:
        """Answer `-i prompt`, or else `-i messages` if they wait for an answer."""
        if not self._llm.has_chat_template(self.lora):
            raise InputError(f"{self._llm.name} has no chat template. `cogmill predict` continues a text", "model")
        if prompt:
            self._say(prompt)
        elif self._messages and self._messages[-1]["role"] in ("user", "tool"):
            self._reply_to(self._messages)

    def take(self, line: str) -> None:
        """Act on one line of input."""
        if not (command := _COMMAND.fullmatch(line)):
            if line.strip():
                self._say(line)
            return
        match command[1], (command[2] or "").strip():
            case "lora", argument:
                if argument:
                    self.use(argument)
                _note(f"Adapter: {self.lora or 'off'}. Loaded: {', '.join(self._llm.loras) or 'none'}.")
            case "set", argument if "=" in argument:
                self._set(argument)
            case "compare", "":
                self._compare()
            case "reset", "":
                self._messages, self._seed = [], None
                _note("The conversation is forgotten.")
            case "exit" | "quit", "":
                raise typer.Exit
            case "help", "":
                _note(_HELP)
            case _:
                raise InputError(f"{brief(line)} is not a command. /help lists them")

    def _say(self, text: str) -> None:
        self._reply_to([*self._messages, {"role": "user", "content": text}])

    def _reply_to(self, messages: list[Any]) -> None:
        """An answer that fails, or is stopped before any text, leaves the conversation as it was."""
        answer, seed = self._answer(messages, self._params(self._inputs, self.lora))
        if answer is not None:
            self._messages, self._seed = [*messages, answer], seed

    def _set(self, pair: str) -> None:
        name = pair.partition("=")[0]
        if name in (*_CHOOSE_ADAPTER, *_MAKE_PROMPT):
            raise InputError(f"{name} cannot be set here: /lora chooses the adapter, and the chat is the prompt", name)
        parsed = schema.parse_inputs([pair], self._properties)  # in which the input's other name has its default
        inputs = self._inputs | {key: parsed[key] for key in (name, _OTHER_NAME.get(name, name))}
        params_of(inputs | {"lora": self.lora}, [])
        self._inputs = inputs

    def _compare(self) -> None:
        if self._seed is None:
            raise InputError("/compare answers the last turn again, and there is none yet")
        if self.lora is None:
            raise InputError("/compare needs an adapter: choose one with /lora NAME")
        for lora in (self.lora, None):
            print(f"With {lora or 'no adapter'}:", flush=True)
            self._answer(self._messages[:-1], self._params(self._inputs | {"seed": self._seed}, lora))

    @staticmethod
    def _params(inputs: Mapping[str, Any], lora: str | None) -> Params:
        return params_of({**inputs, "lora": lora} if lora else {**inputs, "lora_scale": 1.0}, [])

    def _answer(self, messages: list[Any], params: Params) -> tuple[dict[str, Any] | None, int]:
        """Prints the answer as it comes. Returns it as a message, unless it is empty and was stopped, and its seed."""
        from cogmill.inputs.predictions import calls_line

        if system := self._inputs["system_prompt"]:
            messages = [{"role": "system", "content": system}, *messages]
        said, thought = "", False
        with self._llm.submit(self._llm.prepare(messages, params)) as stream:
            try:
                for chunk in stream:
                    typer.secho(chunk.reasoning, dim=True, nl=False, err=True)
                    thought = thought or bool(chunk.reasoning)
                    if thought and chunk.content and not said:
                        print(file=sys.stderr)
                    said += chunk.content
                    print(chunk.content, end="", flush=True)
            except KeyboardInterrupt:
                pass
        done = stream.completion
        print(calls_line(done) if done and done.tool_calls else "", flush=True)

        figures = [f"{stream.completion_tokens:,} tokens"]
        first, last = stream.times.first_token, stream.times.last_token
        if first and last and last > first:
            figures.append(f"{(stream.completion_tokens - 1) / (last - first):.1f} tokens/s")
        _note(", ".join([*figures, f"seed {stream.seed}", done.finish_reason if done else "stopped"]))
        if done is not None:
            return done.to_message(), stream.seed
        message = {"role": "assistant", "content": said}
        return (message if said else None), stream.seed


def _typed_lines(chat: Chat) -> Iterator[str]:
    """What is typed, with editing and this chat's history. A pasted text is one turn."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session = PromptSession[str](output=create_output(sys.stderr))  # stdout has only the answers
    _note("/help lists the commands.")
    while True:
        try:
            yield session.prompt(f"{chat.lora or ''}> ")
        except KeyboardInterrupt:  # it drops the line that was being typed
            continue
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    """Each line as it arrives, so that a program can wait for one answer before it writes the next turn."""
    try:
        yield from io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not UTF-8 text ({error})") from None


def _note(text: str) -> None:
    typer.secho(text, dim=True, err=True)
