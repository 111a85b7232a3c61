"""transformers' model as a `CausalLM`: our memory, attention and products inside its code."""

import functools
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.kernels.rope import HeadTransform
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.worker.batch import Batch
from hotloop.worker.models import bert
from hotloop.worker.models.aliases import Alias, Aliased, aliases_of
from hotloop.worker.models.base import TIED_HEAD, CausalLM, Shape
from hotloop.worker.models.fallback import building, calls, parts
from hotloop.worker.models.fallback.study import Study, refusing, study
from hotloop.worker.models.layers import Loadable
from hotloop.worker.models.rotary import ROPE_KEYS
from hotloop.worker.models.slots import Slot

_NEEDED = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "enable_expert_parallel": False,
    "batch_invariant": False,  # torch's norms sum in an order that depends on the batch
}
# Older versions of transformers saved these constants.
_DERIVED = (r"\.attention\.(masked_)?bias$", r"(^|\.)position_ids$")


def family_for(hf_config: dict[str, Any]) -> type["Wrapped"]:
    with refusing(hf_config):
        if hf_config.get("model_type") in bert.FAMILIES:
            raise building.UnsupportedError("it is an encoder")
        kind = building.model_class(hf_config)
        # Its decoder alone has a class too, which `architectures` would be told to name.
        usually = getattr(kind.config_class, "is_encoder_decoder", False)
        if hf_config.get("is_encoder_decoder", usually):
            raise building.UnsupportedError("it is an encoder-decoder")
        return _family(kind)


@functools.cache
def _family(kind: Any) -> type["Wrapped"]:
    fields = getattr(kind.config_class, "__dataclass_fields__", ())
    members = {
        "architectures": (
            kind.__name__,
            re.sub("(ForCausalLM|LMHeadModel)$", "Model", kind.__name__),
        ),
        "prefix": f"{kind.base_model_prefix}.",
        "config_keys": (*fields, *ROPE_KEYS),
    }
    return type(kind.__name__, (Wrapped,), members)


class Paged:
    """One forward pass's way into the KV cache."""

    def __init__(self, batch: Batch, shape: Shape, dtype: torch.dtype) -> None:
        self.batch, self._sources, self._dtype = batch, shape.kv_sources, dtype
        self._layers = itertools.count()

    def attend(self, call: calls.Call) -> Tensor:
        layer, options = next(self._layers), (call.scale, call.soft_cap)
        if self._sources and (source := self._sources[layer]) != layer:
            queries = parts.as_rows(call.queries.flatten(1).to(self._dtype))
            return self.batch.read(source, queries.view(call.queries.shape), *options)
        qkv = torch.cat(call[:3], dim=1).flatten(1).to(self._dtype).contiguous()
        return self.batch.attend(layer, qkv, HeadTransform(), *options)


class Wrapped(CausalLM):
    """`theirs` is the whole model. `embedding`, `layers` and `head` are parts of it."""

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        found = self._study = study(hf_config)
        self._outruns_positions = context > self.shape.max_positions  # as a drafter may
        theirs = self.theirs = building.build(hf_config)
        building.use_attention(theirs, calls.ATTENTION)
        self._swap_parts(found)
        self.body = theirs.get_submodule(found.body)
        calls.bypass(self.body)
        lists = [each for each in self.body.modules() if isinstance(each, nn.ModuleList)]
        self.layers = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
        self._can_tap = len(self.layers) == self.shape.num_layers and not found.drops_keywords
        for index, layer in enumerate(self.layers if self._can_tap else ()):
            layer.register_forward_pre_hook(functools.partial(_tap, index), with_kwargs=True)
        self.others = Others(theirs, self.prefix, found)
        ignored = theirs._keys_to_ignore_on_load_unexpected or ()
        self._spare = re.compile("|".join((*ignored, *_DERIVED)))
        self._own = {slot.name for slot in self.slots()} | {TIED_HEAD}

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        return study(hf_config).shape

    @classmethod
    def why_eager(cls, hf_config: dict[str, Any]) -> str:
        return study(hf_config).why_eager

    @classmethod
    def check_arguments(cls, args: EngineArgs) -> None:
        for name, only in _NEEDED.items():
            if (value := getattr(args, name)) != only:
                raise ConfigError(
                    f"{name}={value} cannot be honoured for a model that runs transformers' own "
                    f"code, as {cls.__name__} does here"
                )

    def is_spare(self, name: str) -> bool:
        if super().is_spare(name):
            return True
        if name in self._own or name.removesuffix("_inv").removesuffix("_scale") in self._own:
            return False
        spellings = (name, self.prefix + name)
        return name in self.others.twins or any(map(self._spare.search, spellings))

    def further_settings(self) -> dict[str, object]:
        """transformers' code reads its config as it runs."""
        constants = (each.float().numpy().tobytes() for each in self._study.constants.values())
        found = {name: getattr(self.theirs.config, name, None) for name in self.config_keys}
        return found | {"checksum of constants": zlib.crc32(b"".join(constants))}

    def fill(self) -> None:
        for name, values in self._study.constants.items():
            self.theirs.get_buffer(name).copy_(values)

    def forward(self, batch: Batch) -> Tensor:
        if batch.taps and not self._can_tap:
            raise ConfigError(
                "speculative_config: this model's code does not let a drafter read its layers"
            )
        dtype, in_mask = self.embedding.weight.dtype, self._study.drops_keywords
        positions = batch.positions
        if self._outruns_positions:
            positions = positions.clamp(max=self.shape.max_positions - 1)
        step = Paged(batch, self.shape, dtype)
        hidden = calls.run_body(self.body, batch.ids, positions, step, in_mask).to(dtype)
        return hidden.contiguous() if batch.wanted is None else hidden.index_select(0, batch.wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        return calls.run_head(self.theirs, hidden).float().contiguous()

    def __delattr__(self, name: str) -> None:
        if name == "head":  # a model that pools gives it no memory
            self.theirs.set_output_embeddings(nn.Identity())
        super().__delattr__(name)

    def _swap_parts(self, found: Study) -> None:
        theirs = self.theirs
        embedding, head = theirs.get_input_embeddings(), theirs.get_output_embeddings()
        uses = Counter(p for module in theirs.modules() for p in module.parameters(recurse=False))
        ours: dict[nn.Module, nn.Module] = {}
        for path, module in theirs.named_modules():
            name, per_token = path.removeprefix(self.prefix), path in found.per_token
            if module is head:
                ours[module] = self.head = parts.Product(name, module, torch.float32)
                self.head.tied = self.shape.tied
            elif module is embedding and per_token and type(module) is nn.Embedding:
                ours[module] = parts.Table(name, module)
            elif module is embedding:  # it does more than look up, so it stays, and has no LoRA
                vars(module)["name"] = f"{name}.weight"
            elif parts.is_swiglu_experts(module):
                ours[module] = parts.Routed(name, module, found.layout)
            elif per_token and parts.suits_our_kernels(path, module) and uses[module.weight] == 1:
                ours[module] = parts.Product(name, module)
        for path, module in list(theirs.named_modules(remove_duplicate=False)):
            if module in ours:
                theirs.set_submodule(path, ours[module])
        self.embedding = theirs.get_input_embeddings()


def _tap(index: int, layer: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
    for tapped, out in named[calls.STEP].batch.taps:
        if tapped == index:
            out.copy_((args[0] if args else named["hidden_states"])[0])


class Others(Aliased):
    """The slots of the tensors that stay in transformers' modules, and checkpoints' other names."""

    def __init__(self, theirs: Any, prefix: str, found: Study) -> None:
        super().__init__()
        self._layout = found.layout
        ours = [each for each in theirs.modules() if isinstance(each, Loadable)]
        placed = {slot.name for each in ours for slot in each.slots()}
        self._stacks = aliases_of(theirs)
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self.twins: set[str] = set()
        """The further names of tensors that are tied."""
        tensors = [
            (path.removeprefix(prefix), module, name, tensor)
            for path, module, name, tensor in building.tensors_of(theirs)
            if path not in found.constants and not isinstance(module, parts.Routed)
        ]
        embedding = theirs.get_input_embeddings()
        tensors.sort(key=lambda each: each[1] is not embedding)  # a tied matrix goes by that name
        seen = {tensor for path, *_, tensor in tensors if path in placed}
        for path, module, name, tensor in tensors:
            if tensor not in seen:
                seen.add(tensor)
                self._places[path] = module, name
                if pieces := self._layout.pieces.get(path):
                    self._stacks[path] = Alias(tuple(tensor.shape), pieces)
            elif path not in placed:
                self.twins.add(path)

    def slots(self) -> Iterator[Slot]:
        for path, (module, name) in self._places.items():
            tensor = getattr(module, name)
            for piece, index in self._layout.pieces.get(path, {path: ()}).items():
                yield Slot(piece, tensor[index])

    def aliases(self) -> Iterator[tuple[str, Alias]]:
        yield from ((name, self._stacks[name]) for name in self._places if name in self._stacks)
        for name, alias in self._layout.aliases.items():
            yield name, self._stacks.get(next(iter(alias.parts)), alias)
