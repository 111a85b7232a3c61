"""Encodes audio, and writes its keys and values into the cross-attention blocks of a request."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotloop.kernels.operands import Stream
from hotloop.kernels.rope import HeadTransform, rope_and_cache
from hotloop.kernels.transcript import NEVER, NOT_FIRST, Marks, apply_transcript_rules
from hotloop.protocol.plan import StepPlan
from hotloop.protocol.speech import SpeechInfo
from hotloop.worker.batch import Batch
from hotloop.worker.media.encoder import Encoder

if TYPE_CHECKING:
    from hotloop.worker.models.whisper import Whisper
    from hotloop.worker.runner import Runner

_CLIPS_AT_ONCE = 4


class SpeechEncoder(Encoder):
    """All of this happens before the step in which a request joins. Graphs only read the blocks."""

    def __init__(self, runner: "Runner", model: "Whisper") -> None:
        super().__init__(runner)
        self._runner, self._model = runner, model
        self.rows_at_once = _CLIPS_AT_ONCE * self.spec.most_rows
        index, group = len(runner.config.kv_groups) - 1, runner.config.kv_groups[-1]
        self._table = runner.inputs.rows.state.block_tables[index]
        self._block_size = group.block_size
        self._offsets = torch.arange(group.block_size, dtype=torch.int32, device=self.device)
        speech = SpeechInfo.of(runner.config.model)
        bans = bans_of(speech, model.shape.vocab_size).to(self.device)
        runner.sampler.model_rules = partial(
            apply_transcript_rules, bans=bans, marks=marks_of(speech)
        )

    def encode(self, data: Tensor) -> Tensor:
        self._model.clear_key_biases()  # here, since nothing decodes before an encode
        return self._model.tower(data)

    def attach(self, batch: Batch) -> None:
        """The decoder finds the audio in its KV cache."""

    def stage(self, plan: StepPlan, tokens: int) -> None:
        super().stage(plan, tokens)
        for start in range(0, len(plan.fills), _CLIPS_AT_ONCE):
            fills = plan.fills[start : start + _CLIPS_AT_ONCE]
            blocks = torch.stack([self._table[plan.rows[fill.entry]] for fill in fills])
            slots = (blocks[:, :, None] * self._block_size + self._offsets).flatten(1)
            rows = self.upload([fill.rows for fill in fills])
            states = self.outputs.index_select(0, rows.flatten())
            self._write(states, slots[:, : rows.shape[1]].flatten())

    def compile(self) -> None:
        for clips in range(1, _CLIPS_AT_ONCE + 1):
            self.exercise(clips)

    def exercise(self, clips: int = _CLIPS_AT_ONCE) -> None:
        """No block is written."""
        states = self.encode(self.outputs.new_zeros(clips, *self.spec.shape))
        self._write(states, self._offsets.new_full((len(states),), -1))

    def _write(self, states: Tensor, slots: Tensor) -> None:
        """states: [keys, hidden]. slots: [keys]."""
        for layer in list[Any](self._model.layers):
            _, cache = self._runner.cache.layers[layer.cross_index]
            # With no query heads and nothing to rotate, this only writes.
            rope_and_cache(layer.cross_kv(Stream(states)), cache, slots, slots, HeadTransform())


def marks_of(speech: SpeechInfo) -> Marks:
    return Marks(
        end=speech.end,
        start=speech.decoder_start_token_id,
        languages_end=speech.languages.stop if speech.is_multilingual else 0,
        transcribe=speech.transcribe,
        untimed=speech.no_timestamps_token_id,
        latest_opening=speech.first_timestamp
        + min(speech.max_initial_timestamp_index, speech.max_source_positions),
    )


def bans_of(speech: SpeechInfo, vocab: int) -> Tensor:
    bans = torch.zeros(vocab, dtype=torch.int8)
    for tokens, kind in (speech.begin_suppress_tokens, NOT_FIRST), (speech.suppress_tokens, NEVER):
        bans[[token for token in tokens if token < vocab]] = kind
    return bans
