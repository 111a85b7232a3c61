"""`StructuredOutputsParams` as Lark, whether they hold a schema, a regex, choices or a grammar."""

import re
import reprlib

from hotloop.client.grammar.schema import WHITESPACE, json_rule
from hotloop.protocol import validate
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar import Grammar, StructuredOutputsParams
from hotloop.protocol.grammar_check import evident_mistake_in

_FIELD = "structured_outputs"
_MOST_GBNF_RULES = 1000
"""Converting them takes quadratic time."""

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TEMPERATURE = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\btemperature\b", re.MULTILINE)
_PARAMETRIC = re.compile(r"::[ \t]*_[ \t]*[:\[.]")
_BLANK = r"(?:[ \t\n\r]|\\[ stnr]|\\x(?:20|09|0[aAdD]))"
_ONLY_BLANKS = re.compile(rf"(?:{_BLANK}|\[{_BLANK}+\]|\(\?:|[()|?*+]|\{{\d+(?:,\d*)?\}})*+")


def grammar_of(params: StructuredOutputsParams) -> Grammar:
    return Grammar(as_lark(params, "start"))


def as_lark(params: StructuredOutputsParams, rule: str) -> str:
    """Lark that defines `rule`, and no other name, to match what `params` describes."""
    validate.check_structured_outputs(params)
    if params.regex is not None:
        expression = _regex(params.regex, f"the regex {reprlib.repr(params.regex)}")
    elif params.choice is not None:
        # As one terminal, since the parser takes only so many alternatives at a time.
        expression = f"/({'|'.join(map(_literal, params.choice))})/"
    elif params.grammar is not None:
        expression = f"%lark {{\n{_lark(params.grammar)}\n}}"
    else:
        schema = {"type": "object"} if params.json_object else params.json
        closed = params.disable_additional_properties
        expression = json_rule(schema, _FIELD, _whitespace(params), closed)
    return f"{rule}: {expression}\n"


def _regex(pattern: str, what: str) -> str:
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequestError(_FIELD, f"{what} ends with a lone backslash")
    expression = f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
    if mistake := evident_mistake_in(f"start: {expression}"):
        cause = re.sub(r"^at \d+\(\d+\): (invalid regex .*? \(in regex\): )?", "", mistake)
        raise InvalidRequestError(_FIELD, f"{what} cannot be used: {cause}")
    return expression


def _literal(text: str) -> str:
    return re.sub(r"[^\w ]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def _lark(grammar: str) -> str:
    if rules := len(_GBNF_RULE.findall(grammar)):
        from llguidance.gbnf_to_lark import gbnf_to_lark

        if rules > _MOST_GBNF_RULES:
            problem = f"the GBNF grammar has {rules} rules; the limit is {_MOST_GBNF_RULES}"
            raise InvalidRequestError(_FIELD, problem)
        try:
            grammar = gbnf_to_lark(grammar)
        except Exception as error:  # the converter raises plain Exception
            raise InvalidRequestError(_FIELD, f"the GBNF grammar is not valid: {error}") from None
    if _TEMPERATURE.search(grammar):
        raise InvalidRequestError(_FIELD, "a grammar's rule cannot set its own temperature")
    if _PARAMETRIC.search(grammar):  # llguidance has no limit on the work that they cause
        raise InvalidRequestError(_FIELD, "a grammar cannot have parametric rules (name::_)")
    if mistake := evident_mistake_in(grammar):
        raise InvalidRequestError(_FIELD, f"the grammar is not valid: {mistake}")
    return grammar


def _whitespace(params: StructuredOutputsParams) -> str:
    if (pattern := params.whitespace_pattern) is None:
        return "" if params.disable_any_whitespace else WHITESPACE
    if not _ONLY_BLANKS.fullmatch(pattern):
        raise InvalidRequestError(
            _FIELD,
            f"whitespace_pattern {reprlib.repr(pattern)} must match only spaces, tabs and newlines",
        )
    _regex(pattern, "whitespace_pattern")
    return pattern.replace(r"\s", r"[ \t\n\r]")  # JSON has no other whitespace
