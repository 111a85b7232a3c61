"""One generated sequence: its tokens so far, their text, and how much of both was handed out."""

import sys
from dataclasses import dataclass

from hotloop.client.options import Options
from hotloop.client.outputs import CompletionOutput, PositionLogprobs
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.client.text.logprobs import describe
from hotloop.client.text.pieces import Pieces
from hotloop.client.text.stops import StopScanner
from hotloop.protocol.messages import Delta, FinishReason, NewRequest, TokenLogprobs
from hotloop.protocol.params import RequestOutputKind

NEVER = sys.maxsize


@dataclass(slots=True)
class Crashes:
    """The cores that have died under a sample since it last gained a token."""

    length: int
    ticket: int
    seen: int = 0
    blamed: int = 0


class Sample:
    """Text and logprobs are worked out when an output is taken. Only stop strings cannot wait."""

    def __init__(self, index: int, submitted: NewRequest, options: Options) -> None:
        self.index = index
        self.submitted = submitted
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.due = NEVER if options.output_kind is RequestOutputKind.FINAL_ONLY else 1
        """The length at which the next output is wanted."""
        self.ids_only = options.stops is None and submitted.params.logprobs is None
        """Whether extending `token_ids` is all that `add` would do before the end."""
        self.crashes: Crashes | None = None
        self.weights_version = 0
        """Of the tokens beyond `_earlier_versions`."""

        self._options = options
        self._earlier_versions: list[int] = []
        self._taken = 0
        self._end_taken = False
        self._detokenizer: Detokenizer | None = None
        self._scanner = StopScanner(options.stops) if options.stops else None
        self._detokenized = 0
        self._text_end = NEVER
        self._new_text: list[str] = []
        self._text = ""
        self._logprob_detokenizer: Detokenizer | None = None
        self._new_logprobs: list[TokenLogprobs] = []
        self._logprobs: list[PositionLogprobs] = []
        self._logprob_sum = 0.0

    @property
    def has_news(self) -> bool:
        ended_unseen = self.finish_reason is not None and not self._end_taken
        return len(self.token_ids) > self._taken or ended_unseen

    def change_version(self, version: int) -> None:
        """The tokens from here on are made by other weights."""
        self._earlier_versions = self._versions(0)
        self.weights_version = version

    def add(self, delta: Delta) -> None:
        self.token_ids += delta.token_ids
        if delta.logprobs:
            self._new_logprobs += delta.logprobs
        if (finished := delta.finished) is not None:
            self.finish_reason, self.stop_reason = finished.reason, finished.stop_token_id
            if finished.reason == "stop" and not self._options.include_stop:
                self._text_end = len(self.token_ids) - 1
        if self._scanner is not None:
            self._scan(self._scanner)

    def take_output(self, only_new: bool) -> CompletionOutput:
        start = self._taken
        text = self._take_text()
        output = CompletionOutput(
            self.index,
            text,
            self.token_ids[start if only_new else 0 :],
            None,
            None,
            self.finish_reason,
            self.stop_reason,
            self._versions(start if only_new else 0),
        )
        if not only_new:
            output.text = self._text = self._text + text
        if self.submitted.params.logprobs is not None:
            output.logprobs = self._take_logprobs(self.token_ids[start:])
            output.cumulative_logprob = self._logprob_sum
            if not only_new:
                self._logprobs += output.logprobs
                output.logprobs = self._logprobs.copy()
        self._taken = len(self.token_ids)
        self._end_taken = self.finish_reason is not None
        return output

    def _versions(self, start: int) -> list[int]:
        earlier = self._earlier_versions[start:]
        return earlier + [self.weights_version] * (len(self.token_ids) - start - len(earlier))

    def _scan(self, scanner: StopScanner) -> None:
        """Go a token at a time, so that the sample ends on the one that completes a stop string."""
        min_tokens = self.submitted.params.min_tokens
        for end in range(self._detokenized + 1, min(len(self.token_ids), self._text_end) + 1):
            text, stop = scanner.feed(self._detokenize(end), may_stop=end > min_tokens)
            self._new_text.append(text)
            if stop is not None:
                del self.token_ids[end:], self._new_logprobs[end - self._taken :]
                self.finish_reason, self.stop_reason = "stop", stop
                return

    def _take_text(self) -> str:
        if self._scanner is None:
            return self._detokenize(min(len(self.token_ids), self._text_end))
        if self.finish_reason is not None:
            self._new_text.append(self._scanner.flush())
        text = "".join(self._new_text)
        self._new_text.clear()
        return text

    def _detokenize(self, end: int) -> str:
        """The text of the tokens before `end` that have not been detokenized yet."""
        if self._detokenizer is None:
            if (pieces := self._options.text_pieces) is None:
                return ""
            self._detokenizer = self._new_detokenizer(pieces)
        start, self._detokenized = self._detokenized, end
        return self._detokenizer.push(self.token_ids[start:end])

    def _new_detokenizer(self, pieces: Pieces) -> Detokenizer:
        """A grammar matched the output's own bytes, so the prompt's end must not alter them."""
        first = self.submitted
        return Detokenizer(pieces, pieces.anchor if first.grammar else first.prompt)

    def _take_logprobs(self, token_ids: list[int]) -> list[PositionLogprobs]:
        pieces = self._options.logprob_pieces
        if self._logprob_detokenizer is None and pieces is not None:
            self._logprob_detokenizer = self._new_detokenizer(pieces)
        positions, self._new_logprobs = self._new_logprobs, []
        for position in positions:  # in order, so that the sum is the same however it is streamed
            self._logprob_sum += position.logprob
        return describe(token_ids, positions, self._logprob_detokenizer)
