"""Stand-ins for our attention: one checks and records a sequence's calls, and one replays them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hotloop.worker.models.fallback.building import UnsupportedError
from hotloop.worker.models.fallback.calls import STEP, Call, attention

RECORDED = "hotloop_recorded"
"""The same attention as ours, but with masks, which say what each layer is meant to see."""

_UNDERSTOOD = (
    *("scaling", "softcap", "is_causal"),
    "sliding_window",  # as in transformers' eager attention, it is the mask that decides
    *("position_ids", "cache_position", "return_dict", "deterministic"),
)
_KNOWN = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias",
    "alibi": "ALiBi",
    "indices": "a sparse choice of keys",
}
_LONGEST_CHECKED = 2**20
_OWN_MASK = (
    "its attention is chunked, is not causal, or has a mask or a bias of its own, such as ALiBi"
)


def _mask(q_length: int, mask_function: Any, config: Any, **options: Any) -> Tensor:
    """If it is a causal one, a mask has its window attached, until it is changed in any way."""
    window = options.get("local_size") or 0
    longest = min(getattr(config, "max_position_embeddings", q_length), _LONGEST_CHECKED)
    queries, keys = torch.tensor([0, 1, longest // 2, longest - 1])[:, None], torch.arange(longest)
    zero = torch.tensor(0)
    seen = mask_function(zero, zero, queries, keys[None])
    mask = torch.zeros(1, 1, q_length, q_length)
    if (seen == _sees(queries, keys, window)).all():
        vars(mask)["window"] = window
    return mask


def _sees(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


def _attention(module: nn.Module, *operands: Any, **named: Any) -> tuple[Tensor, None]:
    recorder = vars(module)[STEP]
    recorder.drops_keywords |= STEP not in named
    return attention(module, *operands, **named | {STEP: recorder})


AttentionInterface.register(RECORDED, _attention)
AttentionMaskInterface.register(RECORDED, _mask)


class Recorder:
    """Attends over one whole sequence, with only the options that our kernels have."""

    def __init__(self, model: nn.Module, tokens: int) -> None:
        for module in model.modules():
            vars(module)[STEP] = self
        self._tokens = tokens
        self.drops_keywords = False
        self.calls: list[Call] = []
        self.results: list[Tensor] = []

    def attend(self, call: Call) -> Tensor:
        self._check(call)
        groups = call.queries.shape[1] // call.keys.shape[1]
        keys, values = (each.repeat_interleave(groups, 1) for each in (call.keys, call.values))
        scores = torch.einsum("qhd,khd->hqk", call.queries, keys) * call.scale
        if call.soft_cap:
            scores = (scores / call.soft_cap).tanh() * call.soft_cap
        at = torch.arange(self._tokens)
        scores = scores.where(_sees(at[:, None], at, call.mask.window), -torch.inf)
        self.calls.append(call)
        self.results.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values).flatten(1))
        return self.results[-1].clone()

    @property
    def kv_sources(self) -> tuple[int, ...]:
        """As in `Shape`. The calls are kept, so only the same tensors have the same addresses."""
        kinds = [(c.keys.data_ptr(), c.values.data_ptr(), c.mask.window) for c in self.calls]
        return tuple(map(kinds.index, kinds)) if len(set(kinds)) < len(kinds) else ()

    def _check(self, call: Call) -> None:
        for name, value in call.options.items():
            is_off = value is None or (isinstance(value, int | float) and not value)
            if not is_off and name not in _UNDERSTOOD:
                what = _KNOWN.get(name, "an argument that is not understood")
                raise UnsupportedError(f"its attention takes {what} ({name})")
        if not hasattr(call.mask, "window") or call.options.get("is_causal") is False:
            raise UnsupportedError(_OWN_MASK)
        shapes = [tuple(each.shape) for each in call[:3]]
        if {(len(shape), shape[0]) for shape in shapes} != {(3, self._tokens)}:
            raise UnsupportedError("its attention does not have one key and value for each token")
        if shapes[1] != shapes[2] or shapes[0][2] != shapes[1][2]:
            raise UnsupportedError(
                f"its keys and values have heads of unequal sizes, {shapes[1][2]} and "
                f"{shapes[2][2]}, as in latent attention"
            )
        if self.calls and shapes[:2] != [tuple(each.shape) for each in self.calls[0][:2]]:
            raise UnsupportedError("its layers differ in the number or the size of their heads")


class Replayer:
    """Gives some tokens the recorded results, as a cache would. It reads nothing on the host."""

    def __init__(self, recorder: Recorder, tokens: Tensor) -> None:
        self._results = [each[tokens] for each in recorder.results]
        self.calls: list[Call] = []

    def attend(self, call: Call) -> Tensor:
        if call.mask is not None:
            raise UnsupportedError(_OWN_MASK)
        self.calls.append(call)
        return self._results[len(self.calls) - 1]
