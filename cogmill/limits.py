"""Bounds on what one request may bring. docs/inputs.md states them for users."""

from cogmill.errors import InputError

PROMPT_BYTES = 4 * 2**20
MESSAGES = 4096
STOP_STRINGS = 64
STOP_LENGTH = 1024
BIAS_ENTRIES = 4096
STOP_TOKENS = 64
SALT_LENGTH = 1024
TOOLS = 128
TEMPLATE_LENGTH = 2**16  # characters in the chat template of a borrowed adapter, which may be a caller's
NESTING = 128  # of objects and arrays in what a chat template is given
GRAMMAR_BYTES = 2**19  # of a schema, a regex, a list of choices, a grammar, or all the tools together
GRAMMAR_SECONDS = 2  # of processor time, to compile one
SCHEMA_DEPTH = 64  # of objects and arrays in a schema's JSON
CHOICES = 4096
PATTERN_LENGTH = 4096  # characters in a regex, or in one pattern of a schema
PATTERN_REPEATS = 2**16  # the `n` of a pattern's `{n}` or `{n,m}`
TOP_LOGPROBS = 20
ANSWERS = 128
WAITING_REQUESTS = 4096
QUEUE_DEFAULT = 1024  # of the OpenAI server
BODY_BYTES = 32 * 2**20  # JSON can spell a byte of the prompt in six
UPLOAD_SECONDS = 60  # for a request's body to arrive
UPLOAD_BYTES = 256 * 2**20  # of the large bodies that the OpenAI server holds at one time
UNREAD_SECONDS = 60  # after which a client that has stopped reading its reply is dropped
KEPT_SECONDS = 3600  # for which a server keeps a response that is not used, or a prediction that has ended
KEPT_BYTES = 256 * 2**20  # of all those together
INPUT_VALUES = 2**18  # in the JSON of a prediction's inputs, under `--api replicate`
COLUMNS = 4096  # of a batch file


def check(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise InputError(f"{param} has {count:,} {what}; the limit is {limit:,}", param)


def check_text(text: str, param: str) -> int:
    """The size of `text` in bytes, once it is known to be valid Unicode within the prompt limit."""
    if len(text) > PROMPT_BYTES:  # refused without making a copy
        raise InputError(f"{param} has {len(text):,} characters; the limit is {PROMPT_BYTES:,} bytes", param)
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise InputError(f"{param} is not valid Unicode: character {error.start} is a lone surrogate", param) from None
    check(size, PROMPT_BYTES, "bytes", param)
    return size
