"""Structured output in the core: compiling grammars off the loop, and each step's token masks."""
