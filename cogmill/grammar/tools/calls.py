"""The grammar that holds an answer's tool calls to their schemas, spelt as the model's family spells them."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.grammar import forcing, grammars
from cogmill.grammar.grammars import Grammar
from cogmill.grammar.schemas.closing import close_objects
from cogmill.grammar.schemas.keywords import KINDS, UnenforceableError, settle
from cogmill.grammar.schemas.walk import Node, reachable
from cogmill.grammar.tools.rules import Rules
from cogmill.grammar.tools.tags import Tagged
from cogmill.grammar.tools.values import Values
from cogmill.text.answer.arguments import Signature
from cogmill.text.answer.families import Family
from cogmill.text.answer.layout import Calls

_KEPT = 16  # lists of tools. An agent sends the same one with every turn
_NOT_ONLY_LISTING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "const", "enum"}


def grammar_of(calls: Calls, ids: Mapping[str, int], *, in_outline: bool) -> tuple[Grammar, dict[str, Signature]]:
    """The grammar, and each tool's signature if arguments stand in tags.

    `in_outline` holds the tools that are not strict to no more than their arguments' names and types.
    """
    tools = [(name, schema, name in calls.strict) for name, schema in calls.tools.items()]
    return _grammar(json.dumps(tools, ensure_ascii=False), calls.family, tuple(ids.items()), calls.parallel, in_outline)


def or_else(calls: Grammar, answer: Grammar) -> Grammar:
    lark = f"start: calls | answer\ncalls: {grammars.rule(calls)}\nanswer: {grammars.rule(answer)}"
    return Grammar(lark, calls.param, calls.forces and answer.forces)


@lru_cache(_KEPT)
def _grammar(
    tools: str, family: Family, ids: tuple[tuple[str, int], ...], parallel: bool, in_outline: bool
) -> tuple[Grammar, dict[str, Signature]]:
    rules, signatures, ways, forces, places = Rules(family, dict(ids)), {}, [], True, []
    before, _, after = family.call.partition("NAME")
    for name, schema, strict in json.loads(tools):
        try:
            root, arguments, signature = _tool(rules, name, schema, strict=strict, in_outline=in_outline and not strict)
        except UnenforceableError as error:
            raise InputError(f"in tools, the parameters of {name} cannot be enforced: {error}", "tools") from None
        if signature is not None:
            signatures[name] = signature
        ways.append(f"{grammars.marker(name)} {rules.spelt(after, arguments)}")
        forces = forces and forcing.schema_forces_little(root)
        places += [f"{name}: {path}".removesuffix(": ") for node, path in reachable(root) if "oneOf" in node]

    more = f"({rules.spelt(family.between)} call)*" if parallel and family.between is not None else ""
    rules.define("call", [f"{rules.spelt(before)} ({' | '.join(ways)})"])
    rules.define("start", [f"{rules.spelt(family.opening)} call {more} {rules.spelt(family.closing)}"])
    return Grammar("\n".join(rules.lines), "tools", forces, one_ofs=tuple(places)), signatures


def _tool(
    rules: Rules, name: str, schema: Node, *, strict: bool, in_outline: bool
) -> tuple[Node, str, Signature | None]:
    """The schema that is enforced, an expression for the arguments, and their signature if they stand in tags."""
    grammars.check_depth(schema, "tools")
    outline, start = _outline(schema), rules.checkpoint()
    try:
        root = _settled(name, outline if in_outline else schema, strict=strict)
        values, signature = Values(rules, root, strict=strict), None
        if rules.family.tags is not None:
            arguments, signature = Tagged(rules, values, rules.family.tags).arguments()
        elif not (arguments := values.rule(values.shapes.of(root))):
            raise UnenforceableError("no arguments match it")
        values.finish()
    except UnenforceableError:
        if strict or in_outline:
            raise
        rules.restore(start)
        return _tool(rules, name, outline, strict=False, in_outline=True)
    return root, arguments, signature


def _settled(name: str, schema: Node, *, strict: bool) -> Node:
    """The schema that a tool's arguments are held to. As with a function, those that it lists are all there are."""
    settle(schema, strict=strict)
    if "object" not in schema.get("type", "object"):
        raise InputError(f"the parameters of {name} have the type {brief(schema['type'])}, not 'object'", "tools")
    lists_all = schema.get("properties", {}).keys() >= set(schema.get("required", ()))
    if lists_all and not schema.keys() & _NOT_ONLY_LISTING and ("properties" in schema or "type" not in schema):
        schema.setdefault("additionalProperties", False)
    schema["type"] = "object"
    close_objects(schema)
    return schema


def _outline(schema: Node) -> Node:
    def typed(member: Any) -> Node:
        return {"type": member["type"]} if isinstance(member, dict) and member.get("type") in KINDS else {}

    if not isinstance(listed := schema.get("properties"), dict):
        return {"type": schema.get("type", "object")}
    kept = {key: schema[key] for key in ("type", "required") if key in schema}
    return kept | {"properties": {key: typed(member) for key, member in listed.items()}, "additionalProperties": True}
