"""The calls between us and modelling code: into its body, into its head, and back for attention."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from hotloop.worker.models.fallback.building import UnsupportedError

ATTENTION = "hotloop"
"""No mask builder has this name, so transformers builds no masks."""
STEP = "hotloop_step"
"""The keyword that carries a `Step` through the modelling code."""


class Call(NamedTuple):
    """One call of attention. Its tensors are [tokens, heads, head_size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    options: dict[str, Any]

    @property
    def scale(self) -> float:
        scale = self.options.get("scaling")
        return float(self.queries.shape[2] ** -0.5 if scale is None else scale)

    @property
    def soft_cap(self) -> float:
        return float(self.options.get("softcap") or 0)


class Step(Protocol):
    """One forward pass. The n-th call is layer n, whichever module makes it."""

    def attend(self, call: Call) -> Tensor:
        """Returns [tokens, heads * head_size]."""


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> tuple[Tensor, None]:
    """As transformers calls it, with tensors of [1, heads, tokens, head_size]."""
    step: Step | None = named.pop(STEP, None)
    if hasattr(attention_mask, STEP):
        step, attention_mask = getattr(attention_mask, STEP), None
    if step is None:
        raise UnsupportedError("its layers pass neither keywords nor the mask on to attention")
    queries, keys, values = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    heads = step.attend(Call(queries, keys, values, attention_mask, named))
    return heads.view(1, *queries.shape), None


AttentionInterface.register(ATTENTION, attention)


def run_body(body: Any, ids: Tensor, positions: Tensor, step: Step, in_mask: bool) -> Tensor:
    """A flat batch goes in as one sequence. Returns the last hidden states, [tokens, width].

    in_mask: for code that drops keywords. A mask of four axes is passed on untouched.
    """
    inputs = {"input_ids": ids.long()[None], "position_ids": positions.long()[None], STEP: step}
    if in_mask:
        mask = inputs["attention_mask"] = ids.new_empty(1, 1, 0, 0)
        setattr(mask, STEP, step)
    return type(body).forward(body, **inputs, use_cache=False)[0][0]


def bypass(body: nn.Module) -> None:
    """From now on the model around this body computes only its head, for `run_head`."""
    vars(body)["forward"] = _Unchanged


def run_head(model: Any, hidden: Tensor) -> Tensor:
    """The logits, with whatever scaling or capping the model's own `forward` gives them."""
    return model(inputs_embeds=hidden[None], use_cache=False).logits[0]


class _Unchanged:
    """Stands for a body's output: the embeddings that it was given, and nothing else."""

    def __init__(self, *unused: Any, inputs_embeds: Tensor, **others: Any) -> None:
        self.last_hidden_state = inputs_embeds

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
