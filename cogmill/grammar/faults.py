"""llguidance's errors, in our callers' terms."""

import re

NOTHING_MATCHES = "no text that this model can write matches it"
_QUOTED_LINE = re.compile(r"^ *(\d+ \|.*|\^+)$", re.MULTILINE)
_REWORDINGS = (
    (r"(?s)regex parse error:.*?\nerror: ", "a pattern is not valid: "),
    (r"failed to compile JSON schema: |<non-verbose/>|\. Enable 'coerce_one_of'.*|invalid regex .* \(in regex\): ", ""),
    (r"Unimplemented keys", "these keywords are not supported"),
    (r"oneOf constraints are not supported", "the branches of a oneOf may overlap; use anyOf"),
    (r"Resource '(?:json-schema:///)?(.*)' is not present.*", r"$ref or $schema points to '\1', outside the schema"),
    (r"Pointer ('.*') does not exist", r"a $ref points to \1, which does not exist"),
    (r"rollback not supported with (.*) lexemes", r"a rule cannot have \1"),
    (r"lexer error: .*|lexer precomputation failed.*|fuel exhausted.*", "its patterns are too complex"),
    (r"NoExtensionBias", NOTHING_MATCHES),
)


def reworded(fault: str, param: str) -> str:
    """llguidance's message on one short line. A position is of use only to the caller who wrote the Lark."""
    fault = _QUOTED_LINE.sub("", fault)
    for pattern, replacement in (
        *_REWORDINGS,
        (r"^(at )?(\d+)\((\d+)\): ", r"line \2, column \3: " if param == "grammar" else ""),
    ):
        fault = re.sub(pattern, replacement, fault)
    fault = " ".join(fault.split())
    return fault if len(fault) <= 400 else f"{fault[:200]} ... {fault[-200:]}"
