"""How checkpoints store the tensors that transformers renames, stacks or splits on loading."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from hotloop.worker.models.aliases import Alias, Index
from hotloop.worker.models.fallback.building import UnsupportedError

_STACKED = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
_SPLIT = ([("Chunk", 0)], [("Split", 0)])


class Layout(NamedTuple):
    """All names are without the model's prefix."""

    pieces: dict[str, dict[str, Index]]
    """For a stack of experts, its stored matrices by expert, and where in it each one goes."""
    aliases: dict[str, Alias]
    """The stored tensors that go by other names in the model."""


def layout_of(model: Any) -> Layout:
    """Asks transformers what it would save, and where it would load each of those tensors."""
    prefix, state = f"{model.base_model_prefix}.", model.state_dict()
    steps = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [each for each in steps if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in steps if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    saved = loading.revert_weight_conversion(model, dict(state))
    state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}

    stacks: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    aliases = {}
    for key in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters)
        name, target, shape = (
            key.removeprefix(prefix),
            target.removeprefix(prefix),
            saved[key].shape,
        )
        converter: Any = by_pattern.get(pattern or "")
        kinds = converter.operations if converter else ()
        operations = [(type(each).__name__, getattr(each, "dim", None)) for each in kinds]
        if name == target and not operations:
            continue
        if name in state or target not in state or operations not in ([], *_STACKED, *_SPLIT):
            raise UnsupportedError(f"its checkpoints hold {key} in a layout that cannot be read")
        if operations in _STACKED:
            stacks[target][pattern].append(name)
        elif operations:
            patterns = converter.target_patterns
            targets = [target.replace(patterns[0], each) for each in patterns]
            aliases[name] = Alias(tuple(shape), _rows({each: state[each] for each in targets}))
        else:
            aliases[name] = Alias(tuple(shape), {target: ()})

    pieces = {}
    for target, found in stacks.items():
        patterns = by_pattern[next(iter(found)) or ""].source_patterns
        pieces[target] = _stacked([found[each] for each in patterns], state[target])
    return Layout(pieces, aliases)


def _rows(parts: dict[str, Tensor]) -> dict[str, Index]:
    start = 0
    return {name: (slice(start, start := start + len(part)),) for name, part in parts.items()}


def _stacked(kinds: list[list[str]], stack: Tensor) -> dict[str, Index]:
    """kinds: every expert's gate and then every expert's up, or just the one kind."""
    rows = stack.shape[1] // len(kinds)
    return {
        name: (expert, slice(kind * rows, (kind + 1) * rows))
        for expert, names in enumerate(zip(*kinds, strict=True))
        for kind, name in enumerate(names)
    }
