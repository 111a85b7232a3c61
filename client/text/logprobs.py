"""Turns the core's logprobs into the dictionaries that callers read."""

from hotloop.client.outputs import Logprob, PositionLogprobs
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.protocol.messages import TokenLogprobs


def describe(
    token_ids: list[int], positions: list[TokenLogprobs], detokenizer: Detokenizer | None
) -> list[PositionLogprobs]:
    """One dictionary for each position, the chosen token first. Advances `detokenizer`."""
    described = []
    for token_id, position in zip(token_ids, positions, strict=True):
        entries = {token_id: Logprob(position.logprob, position.rank)}
        top = zip(position.top_ids, position.top_logprobs, strict=True)
        for rank, (candidate, logprob) in enumerate(top, start=1):
            if candidate != token_id:
                entries[candidate] = Logprob(logprob, rank)
        if detokenizer is not None:
            for candidate, entry in entries.items():
                entry.decoded_token, entry.token_bytes = detokenizer.peek(candidate)
            detokenizer.push([token_id])
        described.append(entries)
    return described
