"""Builds checked requests from what callers pass. Every entry point comes through here."""

import dataclasses
import hashlib
import itertools
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from hotloop.client.labels import checked_id
from hotloop.client.media.reader import MediaReader
from hotloop.client.options import Options
from hotloop.client.outputs import RequestMetrics
from hotloop.client.prompts import Prompt, Tokenization, read_prompts
from hotloop.client.request import Request
from hotloop.client.sample import Sample
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol import validate
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.lora import LoRARequest, check_adapter
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.params import RequestOutputKind, SamplingParams
from hotloop.protocol.pooling import Pool


class RequestBuilder:
    def __init__(self, args: EngineArgs, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self.media = MediaReader(args, config, tokenizer)
        self._stream_interval = args.stream_interval
        self._random = random.Random(args.seed)
        self._core_ids = itertools.count()
        tokenizer_eos = tokenizer.pretrained.eos_token_id if tokenizer else None
        self._eos_token_ids = sorted(
            token
            for token in {*config.model.eos_token_ids, tokenizer_eos}
            if token is not None and 0 <= token < config.model.vocab_size
        )

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._config.model.sampling_defaults)

    def options(
        self, params: SamplingParams | None, output_kind: RequestOutputKind | None = None
    ) -> Options:
        params = self.default_params() if params is None else params
        return Options.of(params, self._tokenizer, output_kind)

    def prompts(
        self, prompts: Sequence[Any], tokenization_kwargs: Mapping[str, Any] | None
    ) -> list[Prompt | InvalidRequestError]:
        tokenization = Tokenization.of(tokenization_kwargs, self._config.max_model_len)
        if self.media.modality == "audio" and tokenization.add_special_tokens is None:
            # Whisper's tokenizer would wrap the text as a finished transcript.
            tokenization = dataclasses.replace(tokenization, add_special_tokens=False)
        return read_prompts(prompts, self._tokenizer, tokenization, self.media)

    def prompt(self, prompt: Any, tokenization_kwargs: Mapping[str, Any] | None) -> Prompt:
        (result,) = self.prompts([prompt], tokenization_kwargs)
        if isinstance(result, InvalidRequestError):
            raise result
        return result

    def request(
        self,
        request_id: str,
        prompt: Prompt,
        options: Options,
        priority: int = 0,
        arrival_time: float | None = None,
        trace_headers: Mapping[str, str] | None = None,
        adapter: LoRARequest | None = None,
        pooling: Pool | None = None,
    ) -> Request:
        checked_id(request_id)
        if not isinstance(trace_headers, Mapping | None):
            raise InvalidRequestError("trace_headers", f"must be a dict, got {trace_headers!r}")
        if adapter is not None:
            check_adapter(adapter, self._config)
        first = NewRequest(
            id=next(self._core_ids),
            prompt=prompt.token_ids,
            params=options.for_core,
            pooling=pooling,
            eos_token_ids=self._eos_token_ids,
            bad_word_ids=options.bad_word_ids,
            priority=priority,
            arrival_time=time.time() if arrival_time is None else arrival_time,
            cache_salt=prompt.cache_salt,
            grammar=options.grammar,
            media=prompt.media,
            adapter=adapter,
        )
        validate.check_request(first, self._config)
        # numpy's numbers and strings pass the check, but cannot be encoded.
        first.priority, first.arrival_time = int(first.priority), float(first.arrival_time)
        first.cache_salt = first.cache_salt and str(first.cache_salt)
        headers = None if trace_headers is None else dict(trace_headers)
        metrics = RequestMetrics(first.arrival_time, trace_headers=headers)
        samples = self._samples(first, options)
        return Request(request_id, prompt, options, samples, metrics, self._stream_interval)

    def _samples(self, first: NewRequest, options: Options) -> list[Sample]:
        seed = self._random.getrandbits(63) if options.seed is None else options.seed
        first.params = replace(first.params, seed=seed)
        samples = [Sample(0, first, options)]
        for index in range(1, options.n):
            params = replace(first.params, seed=_derive_seed(seed, index), prompt_logprobs=None)
            sibling = replace(first, id=next(self._core_ids), params=params, is_sibling=True)
            samples.append(Sample(index, sibling, options))
        return samples


def _derive_seed(seed: int, index: int) -> int:
    """Hashed, since `seed + index` would repeat samples between requests with nearby seeds."""
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
