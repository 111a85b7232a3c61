"""Reads a PEFT adapter from a folder or the Hub, and checks it against the model."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load as load_safetensors
from torch import Tensor

from hotloop.protocol.args import is_on_hub
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.checkpoint import read_json
from hotloop.worker.lora.settings import CONFIG_FILE, Settings, read_settings
from hotloop.worker.lora.slots import Packed, Slots, Target
from hotloop.worker.models.base import CausalLM

_SAFE_FILE, _TORCH_FILE = "adapter_model.safetensors", "adapter_model.bin"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<table>[AB])"
    r"|(?:base_layer\.)?weight|base_layer\.(?P<bias>bias))"
)
_EXPERTS = re.compile(r"\.(experts|router|gate|(in|out)put_linear)\.")
_SKETCH_ROWS, _SKETCH_TOLERANCE = 4096, 0.02


@dataclass
class Adapter:
    packed: Packed
    digest: str
    base_copies: dict[str, tuple[Tensor, Tensor]]
    """PEFT saves a targeted embedding or head whole. For each unchecked one, this rank's
    rows of the model's, and a sketch of the same rows of the copy."""

    def check_base_copies(self) -> None:
        """It reads the model's weights, and so belongs on the thread that may put them to sleep."""
        for key, (weight, saved) in self.base_copies.items():
            ours = _sketch(weight).cpu()
            error, size = (saved - ours)[:, 1:].abs().amax(1), ours[:, 0]
            if not (error <= _SKETCH_TOLERANCE * size + 1e-6).all():
                problem = "differs from the model's own, and replacing weights is not supported"
                raise CheckpointError(f"{key} {problem}")
        self.base_copies = {}


def read_adapter(path: str, slots: Slots, model: CausalLM, max_rank: int) -> Adapter:
    folder, prefix = _locate(path), model.prefix
    settings = read_settings(read_json(folder / CONFIG_FILE))
    halves: dict[str, dict[str, Tensor]] = {}
    copies: dict[str, tuple[Tensor, Tensor]] = {}
    for key, tensor in _tensors(folder).items():
        found = _KEY.fullmatch(key)
        name = _own_name(found["module"], prefix) if found else ""
        if not (target := slots.targets.get(name)) and model.is_spare(f"{name}.lora_A.weight"):
            continue  # such as a vision tower that is not loaded, so it changes no result
        if not target and _EXPERTS.search(key):
            problem = "adapts an expert or a router, which is not supported"
            raise CheckpointError(f"the tensor {key} {problem}; target the attention's matrices")
        if not found or not target:
            raise CheckpointError(f"the tensor {key} matches nothing in this model")
        module, is_table = found["module"], target.is_table
        if half := found["table" if is_table else "linear"]:
            _check_half(key, tensor, half, target, settings.rank(module), max_rank)
            if not settings.selects(module):
                raise CheckpointError(f"the tensor {key} is not among {CONFIG_FILE}'s targets")
            if halves.setdefault(module, {}).setdefault(half, tensor) is not tensor:
                raise CheckpointError(f"the tensor {key} is stored twice")
        elif found["table"] or found["linear"] or not (is_table or name == "lm_head"):
            raise CheckpointError(f"the tensor {key} is not a LoRA matrix of its module")
        else:
            copies |= _base_copy(key, tensor, target, is_bias=bool(found["bias"]))
    pairs = _pairs(halves, settings, prefix)
    packed = slots.pack(pairs)
    if not packed.values.isfinite().all():
        raise CheckpointError(f"its weights, once scaled, are not all finite in {slots.dtype}")
    return Adapter(packed, _digest(pairs), copies)


def _locate(path: str) -> Path:
    folder = Path(os.path.expanduser(path))
    if is_on_hub(path) and _HUB_NAME.fullmatch(path):
        folder = _download(path)
    if not os.path.isdir(folder):
        raise CheckpointError(f"{path} is not a folder")
    if not (folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"{path} has no {CONFIG_FILE}")
    return folder


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, _SAFE_FILE]))
        if not (folder / _SAFE_FILE).exists():
            folder = Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, _TORCH_FILE]))
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well
        raise CheckpointError(
            f"{name} is not a folder, and fetching it from the Hugging Face Hub failed: {error}"
        ) from None
    return folder


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Read, not mapped: a trainer that overwrote a mapped file could kill this process."""
    files = [folder / name for name in (_SAFE_FILE, _TORCH_FILE) if (folder / name).is_file()]
    if not files:
        raise CheckpointError(f"{folder} has neither {_SAFE_FILE} nor {_TORCH_FILE}")
    try:
        if files[0].name == _SAFE_FILE:
            return load_safetensors(files[0].read_bytes())
        tensors = torch.load(files[0], map_location="cpu", weights_only=True)
    except Exception as error:  # each layer of either format has errors of its own
        raise CheckpointError(f"cannot read {files[0]}: {error}") from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise CheckpointError(f"{files[0]} must hold a dict of tensors")
    return {str(key): tensor.detach() for key, tensor in tensors.items()}


def _check_half(
    key: str, tensor: Tensor, half: str, target: Target, rank: int, max_rank: int
) -> None:
    expected = [rank, target.inputs] if half == "A" else [target.width, rank]
    if list(tensor.shape) != expected:
        problem = f"has shape {list(tensor.shape)}, but this model at rank {rank} needs {expected}"
        raise CheckpointError(f"{key} {problem}")
    if rank > max_rank:
        raise CheckpointError(f"{key} has rank {rank}, but the engine has max_lora_rank={max_rank}")
    if not tensor.is_floating_point():
        raise CheckpointError(f"{key} is stored as {tensor.dtype}, not as floating point")


def _base_copy(
    key: str, tensor: Tensor, target: Target, is_bias: bool
) -> dict[str, tuple[Tensor, Tensor]]:
    """The entry for `Adapter.base_copies`, if this rank has the module."""
    shape = target.shape[:1] if is_bias else target.shape
    if list(tensor.shape) != shape:
        problem = f"has shape {list(tensor.shape)}, not {shape}"
        raise CheckpointError(f"{key} {problem}; added tokens are not supported")
    if target.part is None:
        return {}
    if (ours := getattr(target.part, "bias" if is_bias else "weight", None)) is None:
        raise CheckpointError(f"the tensor {key} matches nothing in this model")
    rows = target.cut.take(tensor) if target.cut else tensor
    return {key: (ours[:, None], _sketch(rows[:, None])) if is_bias else (ours, _sketch(rows))}


def _own_name(module: str, prefix: str) -> str:
    """transformers names the decoder of a model for images otherwise than its checkpoints do."""
    return re.sub(r"^(model\.)?language_model\.", "", module.removeprefix(prefix))


def _pairs(
    halves: dict[str, dict[str, Tensor]], settings: Settings, prefix: str
) -> dict[str, tuple[Tensor, Tensor, float]]:
    if not halves:
        raise CheckpointError("it holds no LoRA matrices")
    pairs = {}
    for module, pair in sorted(halves.items()):
        for missing in {"A", "B"} - pair.keys():
            raise CheckpointError(f"{module} lacks its matrix lora_{missing}")
        if (name := _own_name(module, prefix)) in pairs:
            raise CheckpointError(f"{name} is stored twice, with and without {prefix!r}")
        pairs[name] = pair["A"], pair["B"], settings.scale(module)
    return pairs


def _digest(pairs: dict[str, tuple[Tensor, Tensor, float]]) -> str:
    """Of what decides the result, so neither the file's format nor the engine's dtype matters."""
    digest = hashlib.sha256()
    for name, (a, b, scale) in pairs.items():
        digest.update(repr((name, len(a), scale)).encode())
        for matrix in (a, b):
            digest.update(matrix.float().contiguous().numpy().data)
    return digest.hexdigest()


def _sketch(matrix: Tensor) -> Tensor:
    """[rows, 5]: each row's length, and its products with four fixed vectors of signs."""
    bits = torch.randint(2, (matrix.shape[1], 4), generator=torch.Generator().manual_seed(0))
    signs = (bits * 2.0 - 1).to(matrix.device)
    slices = (part.float() for part in matrix.split(_SKETCH_ROWS))
    return torch.cat([torch.cat([x.norm(dim=1, keepdim=True), x @ signs], 1) for x in slices])
