"""One prompt with its `n` samples, and the `RequestOutput`s made from them."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from hotloop.client.options import Options
from hotloop.client.outputs import PositionLogprobs, RequestMetrics, RequestOutput
from hotloop.client.prompts import Prompt
from hotloop.client.sample import Sample
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.client.text.logprobs import describe
from hotloop.protocol.messages import Delta, FinishReason, Started, TokenLogprobs
from hotloop.protocol.params import RequestOutputKind


def _ignore(request: "Request") -> None:
    """Nobody waits for it before it is submitted, or after its end."""


class Request:
    """It holds state, not a queue: however late an output is taken, it covers all that is new."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        options: Options,
        samples: list[Sample],
        metrics: RequestMetrics,
        stream_interval: int,
    ) -> None:
        self.request_id = request_id
        self.prompt = prompt
        self.samples = samples
        self.metrics = metrics
        self.finished = False
        self.error: Exception | None = None
        self.weights_version = 0
        self.lora_request = samples[0].submitted.adapter
        self.notify: Callable[[Request], object] = _ignore
        """Called when an output is due. Set on submission."""
        self._options = options
        self._stream_interval = stream_interval
        self._num_running = len(samples)
        self._num_cached_tokens = 0
        self._prompt_token_ids: list[int] | None = None
        self._new_prompt_logprobs: list[TokenLogprobs] | None = None
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None

    def sample_started(self, sample: Sample, started: Started) -> None:
        if self.metrics.first_token_time is None:
            self.metrics.first_token_time = time.time()
            self.metrics.time_in_queue = started.queue_seconds
        if adapter := sample.submitted.adapter:  # after a crash, only the same content will do
            digest = started.adapter_digest
            sample.submitted.adapter = replace(adapter, digest=digest, load_inplace=False)
        if sample.index == 0:  # the others find the first one's prompt in the cache
            self._num_cached_tokens = started.num_cached_tokens
            if sample.submitted.params.prompt_logprobs is not None:
                self._new_prompt_logprobs = started.prompt_logprobs or []

    def sample_changed_version(self, sample: Sample, delta: Delta) -> None:
        if delta.token_ids or not any(each.token_ids for each in self.samples):
            sample.change_version(delta.weights_version)
            self.weights_version = delta.weights_version

    def sample_finished(self) -> None:
        self._num_running -= 1
        if not self._num_running:
            self.end("stop")
        elif self._options.output_kind is not RequestOutputKind.FINAL_ONLY:
            self.notify(self)

    def end(self, reason: FinishReason, error: Exception | None = None) -> None:
        """Finish the request, giving `reason` to the samples that are still running."""
        for sample in self.samples:
            sample.finish_reason = sample.finish_reason or reason
        self.finished, self.error = True, error
        self.metrics.finished_time = time.time()
        self.notify(self)
        self.notify = _ignore  # its owner holds this request, and a cycle would outlast both

    def take_output(self) -> RequestOutput:
        only_new = self._options.output_kind is RequestOutputKind.DELTA
        completions = []
        for sample in self.samples:
            if sample.has_news:
                sample.due = len(sample.token_ids) + self._stream_interval
            elif only_new:
                continue
            completions.append(sample.take_output(only_new))
        if self._prompt_token_ids is None:
            self._prompt_token_ids = self.prompt.token_ids.tolist()
        if self._new_prompt_logprobs is not None:
            self._prompt_logprobs = self._describe_prompt(self._new_prompt_logprobs)
            self._new_prompt_logprobs = None
        elif only_new:
            self._prompt_logprobs = None
        return RequestOutput(
            self.request_id,
            self.prompt.text,
            self._prompt_token_ids,
            self._prompt_logprobs,
            completions,
            self.finished,
            self.metrics,
            self._num_cached_tokens,
            self.weights_version,
            self.error,
            self.lora_request,
        )

    def _describe_prompt(self, positions: list[TokenLogprobs]) -> list[PositionLogprobs | None]:
        first, *rest = self.prompt.token_ids.tolist()
        pieces = self._options.logprob_pieces
        detokenizer = None if pieces is None else Detokenizer(pieces, [first])
        return [None, *describe(rest, positions, detokenizer)]
