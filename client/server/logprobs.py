"""Writes logprobs in the three forms of the API: chat's, completions' and vLLM's."""

from hotloop.client.outputs import Logprob, PositionLogprobs
from hotloop.client.server.replies import (
    ChatLogprob,
    ChatLogprobs,
    CompletionLogprobs,
    PromptLogprobs,
    RankedLogprob,
    TopLogprob,
)

_FLOOR = -9999.0  # JSON has no infinity


def for_chat(
    token_ids: list[int], positions: list[PositionLogprobs], count: int, as_ids: bool
) -> ChatLogprobs:
    def fields(token_id: int, entry: Logprob) -> tuple[str, float, list[int]]:
        return _spell(token_id, entry, as_ids), _finite(entry), list(entry.token_bytes or b"")

    content = []
    for token_id, position in zip(token_ids, positions, strict=True):
        top = [TopLogprob(*fields(*candidate)) for candidate in _by_rank(position)[:count]]
        content.append(ChatLogprob(*fields(token_id, position[token_id]), top))
    return ChatLogprobs(content)


def add_position(
    logprobs: CompletionLogprobs,
    token_id: int,
    position: PositionLogprobs,
    offset: int,
    as_ids: bool,
) -> None:
    top: dict[str, float] = {}
    for candidate, entry in _by_rank(position):  # of two that read the same, the likelier stays
        top.setdefault(_spell(candidate, entry, as_ids), _finite(entry))
    logprobs.tokens.append(_spell(token_id, position[token_id], as_ids))
    logprobs.token_logprobs.append(_finite(position[token_id]))
    logprobs.top_logprobs.append(top)
    logprobs.text_offset.append(offset)


def starting_with(token_id: int, token_bytes: bytes | None, as_ids: bool) -> CompletionLogprobs:
    """The start of an echo: nothing predicts a prompt's first token."""
    token = _spell(token_id, Logprob(0, token_bytes=token_bytes), as_ids)
    return CompletionLogprobs([token], [None], [None], [0])


def for_prompt(positions: list[PositionLogprobs | None] | None) -> PromptLogprobs:
    return [
        None
        if position is None
        else {t: RankedLogprob(_finite(e), e.rank, e.decoded_token) for t, e in position.items()}
        for position in positions or ()
    ]


def _by_rank(position: PositionLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: -item[1].logprob)


def _finite(entry: Logprob) -> float:
    return max(_FLOOR, entry.logprob)


def _spell(token_id: int, entry: Logprob, as_ids: bool) -> str:
    if as_ids or entry.token_bytes is None:
        return f"token_id:{token_id}"
    try:
        return entry.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)
