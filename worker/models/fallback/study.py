"""Finds out what a model does by running it without weights, and refuses what we would get wrong.

One sequence runs as transformers runs it, and then with our kind of attention. Its tokens then run
shuffled beside a stranger, and one of them alone. Each must come out the same every time, which
shows that tokens meet only in attention, and know their places only from `position_ids`.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models import FAMILIES
from hotloop.worker.models.base import Shape
from hotloop.worker.models.fallback import building, calls
from hotloop.worker.models.fallback.building import UnsupportedError
from hotloop.worker.models.fallback.names import Layout, layout_of
from hotloop.worker.models.fallback.rehearsal import RECORDED, Recorder, Replayer
from hotloop.worker.models.fallback.weightless import (
    FarApart,
    HostCalls,
    HostOperations,
    Weightless,
)

_SHUFFLED = (7, 2, 10, 0, 5, 9, 1, 8, 3, 6, 4)
_TOKENS = len(_SHUFFLED)
_STRANGERS = 12
"""With them a batch has 23 tokens, which is unlikely to be the size of anything else."""
_TOLERANCE = 2e-3


class Study(NamedTuple):
    shape: Shape
    body: str
    """The path of the module that turns ids into the last hidden states."""
    drops_keywords: bool
    """Its layers do not pass them on to attention."""
    per_token: frozenset[str]
    """The paths of the modules that are always called with one row for each token."""
    constants: dict[str, Tensor]
    layout: Layout
    why_eager: str


def study(hf_config: dict[str, Any]) -> Study:
    with refusing(hf_config):
        return _study(json.dumps(hf_config, sort_keys=True))


@contextlib.contextmanager
def refusing(hf_config: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # modelling code raises whatever it likes
        known = isinstance(error, UnsupportedError)
        why = str(error) if known else f"trying it raised {type(error).__name__}: {error}"
        if str(hf_config.get("model_type")) in FAMILIES:
            why += "; with model_impl='auto' it runs in our own code"
        raise CheckpointError(
            f"config.json: model_type {hf_config.get('model_type')!r} is not supported through "
            f"transformers: {why}"
        ) from error


@functools.lru_cache(4)
@torch.inference_mode(False)  # or else products reach `Weightless` under other names
@torch.no_grad()
def _study(text: str) -> Study:
    model = building.build(json.loads(text))
    layout, constants = layout_of(model), building.compute_constants(model)
    embedding = model.get_input_embeddings().weight
    tied = getattr(model.get_output_embeddings(), "weight", None) is embedding
    ids = (torch.arange(_TOKENS) * 7 + 5) % len(embedding)
    with Weightless(model):
        with _entered(model) as entered:
            expected = model(input_ids=ids[None], use_cache=False).logits[0]
        path = next((p for p, m, _ in entered if p and isinstance(m, PreTrainedModel)), "")
        body, recorder = model.get_submodule(path), Recorder(model, _TOKENS)
        building.use_attention(model, RECORDED)
        hidden = calls.run_body(body, ids, torch.arange(_TOKENS), recorder, False) if path else None
        if hidden is None or not recorder.calls:
            raise UnsupportedError("it does not use transformers' attention interface")
        calls.bypass(body)
        if not _same(calls.run_head(model, hidden), expected):
            raise UnsupportedError("its logits change when it is given positions and our attention")
        shape = _shape(model, recorder, hidden, expected, tied)
        building.use_attention(model, calls.ATTENTION)
        per_token, found = _rehearse(model, body, ids, recorder, expected, shape)
    names = ", ".join(sorted(set(found)))
    why = names and f"the model's code uses tensors on the host ({names})"
    return Study(shape, path, recorder.drops_keywords, per_token, constants, layout, why)


def _shape(model: Any, recorder: Recorder, hidden: Tensor, logits: Tensor, tied: bool) -> Shape:
    positions = getattr(model.config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < _TOKENS:
        raise UnsupportedError(f"its max_position_embeddings is {positions!r}")
    head = model.get_output_embeddings()
    rows = len(model.get_input_embeddings().weight)
    if type(head) is not nn.Linear or logits.shape[1] > rows:
        raise UnsupportedError("its output head is not one product over the ids that it reads")
    first = recorder.calls[0]
    return Shape(
        vocab_size=logits.shape[1],
        hidden_size=hidden.shape[1],
        num_layers=len(recorder.calls),
        heads=first.queries.shape[1],
        kv_heads=first.keys.shape[1],
        head_size=first.keys.shape[2],
        max_positions=positions,
        tied=tied,
        windows=tuple(call.mask.window for call in recorder.calls),
        kv_sources=recorder.kv_sources,
    ).checked()


def _rehearse(
    model: Any, body: nn.Module, ids: Tensor, recorder: Recorder, logits: Tensor, shape: Shape
) -> tuple[frozenset[str], list[str]]:
    """Run a prefill's batch and a decode's. Returns `per_token`, and what no graph can hold."""
    found: list[str] = []
    per_token: dict[str, bool] = {}
    for order, strangers in ((_SHUFFLED, _STRANGERS), (_SHUFFLED[:1], 0)):
        tokens = torch.tensor([*[0] * strangers, *order])
        positions = torch.tensor([*[shape.max_positions - 1] * strangers, *order])
        replayer, given = Replayer(recorder, tokens), ids[tokens]
        numbering = FarApart(len(tokens)) if strangers else contextlib.nullcontext()
        with _entered(model) as entered, HostOperations(found), HostCalls(found), numbering:
            hidden = calls.run_body(body, given, positions, replayer, recorder.drops_keywords)
            ours = calls.run_head(model, hidden)
        pairs = [(ours, logits)]
        for new, old in zip(replayer.calls, recorder.calls, strict=True):
            pairs += zip(new[:3], old[:3], strict=True)
        if not all(_same(new[strangers:], old[list(order)]) for new, old in pairs):
            raise UnsupportedError(
                "its tokens affect each other outside attention, or it ignores position_ids"
            )
        for path, module, x in entered:
            width = 1 if isinstance(module, nn.Embedding) or x is None else x.shape[-1]
            fits = x is not None and x.numel() == len(tokens) * width
            per_token[path] = per_token.get(path, True) and fits
    return frozenset(path for path, fits in per_token.items() if fits), found


@contextlib.contextmanager
def _entered(model: nn.Module) -> Iterator[list[tuple[str, nn.Module, Tensor | None]]]:
    """Lists the modules that are called, each with its argument if that is one tensor."""
    entered: list[tuple[str, nn.Module, Tensor | None]] = []

    def note(path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_one = len(args) == 1 and isinstance(args[0], Tensor) and args[0].ndim
        entered.append((path, module, args[0] if is_one else None))

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, path)))
        yield entered


def _same(ours: Tensor, theirs: Tensor) -> bool:
    """Token by token, but for rounding. NaN equals nothing."""
    if ours.shape != theirs.shape:
        return False
    errors = (ours - theirs).flatten(1).norm(dim=1)
    return bool((errors <= _TOLERANCE * theirs.flatten(1).norm(dim=1)).all())
