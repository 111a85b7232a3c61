"""What a caller can ask of one request."""

import copy
import enum
from typing import Any

import msgspec

from hotloop.protocol import extra_args, validate
from hotloop.protocol.grammar import StructuredOutputsParams

GREEDY_BELOW = 1e-5
"""A temperature under this value means greedy decoding."""


class RequestOutputKind(enum.Enum):
    """What each streamed `RequestOutput` holds."""

    CUMULATIVE = 0
    """Everything generated so far."""
    DELTA = 1
    """Only what is new since the previous output."""
    FINAL_ONLY = 2
    """Everything, once, when the request ends."""


class TokenParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The options that the engine core applies, all in terms of token ids."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    """None, or more than fits, generates to the end of the context."""
    min_tokens: int = 0
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the chosen one; -1 for all."""
    prompt_logprobs: int | None = None
    extra_args: dict[str, Any] | None = None
    """Plain data for the engine's logits processors."""


class SamplingParams(TokenParams, kw_only=True, omit_defaults=True):
    """How to generate for one prompt. Bad values raise `InvalidRequestError`."""

    n: int = 1
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool = False
    bad_words: list[str] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        validate.check_sampling_params(self)
        # Lists of their own, which callers append to.
        self.stop, self.bad_words = self.stop_strings, list(self.bad_words or ())
        self.stop_token_ids = _plain(self.stop_token_ids) or []

    @property
    def stop_strings(self) -> list[str]:
        """`stop` as a list, however it was given."""
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def for_engine(self, seed: int) -> TokenParams:
        """A snapshot of the core's share of these options, for one sample with its own seed."""
        names = (name for name in TokenParams.__struct_fields__ if name != "extra_args")
        values = {name: _plain(getattr(self, name)) for name in names}
        values["seed"] = seed
        return TokenParams(**values, extra_args=extra_args.checked_copy(self.extra_args))


def _plain(value: Any) -> Any:
    """Copy `value` into built-in types, since callers pass sets, tuples and numpy numbers."""
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, dict):
        return {int(token): float(bias) for token, bias in value.items()}
    if isinstance(value, validate.ID_COLLECTIONS):
        return [int(token) for token in value]
    return int(value) if validate.is_integer(value) else float(value)
