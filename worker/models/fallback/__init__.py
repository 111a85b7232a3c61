"""Runs any decoder through transformers' own code. Only such a model imports this, which is slow.

`study` finds out, without weights, what a model does and whether we would compute the same.
`model` then wraps it as a `CausalLM`.
"""
