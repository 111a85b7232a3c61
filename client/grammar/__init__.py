"""Turns every kind of structured output into one kind, a Lark grammar for the core to enforce."""

from hotloop.client.grammar.lark import as_lark, grammar_of
from hotloop.client.grammar.schema import json_rule

__all__ = ["as_lark", "grammar_of", "json_rule"]
