"""The fixed limits on one request. The library's own limits apply as well."""

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_N = 128
MAX_PROMPTS = 2048
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_REQUEST_ID = 256
MAX_TOKENIZED = 2**21
"""The bytes of a text that need not fit in the context. Tokenizing takes 500 times as many."""
MAX_COPIED = 2**26
"""The bytes of grammar and `allowed_token_ids`, of which each sequence takes a copy to the core."""
MAX_REPEATED = 2**22
"""Prompt tokens that a completion sends back, counting each sample's copy and each logprob."""
