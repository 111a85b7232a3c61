"""Finds out what a caller's code did to a model's tensors, however it wrote to them."""

import torch
from torch import Tensor, nn

_LANES = 8191
"""A prime, so that swapping rows or columns of a matrix moves words between lanes."""


class WeightWatch:
    """Made before the code runs. It reads every weight once now, and once in `changed`."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module, name, f"{path}.{name}", tensor)
            for path, module in model.named_modules()
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        ]
        self._memory = {tensor: tensor.data for *_, tensor in self._places}
        self._before = self._checksums()

    def put_back(self) -> list[str]:
        """Graphs and sleep know tensors by their addresses, so copy replacements into the old ones.

        Returns the names of the replacements that did not fit, and were dropped.
        """
        dropped = []
        for module, name, path, tensor in self._places:
            memory, now = self._memory[tensor], getattr(module, name, None)
            fits = isinstance(now, Tensor) and now.layout == memory.layout and not now.is_meta
            if now is None or not fits or (now.shape, now.dtype) != (memory.shape, memory.dtype):
                dropped.append(path)
            elif (now.data_ptr(), now.stride()) != (memory.data_ptr(), memory.stride()):
                memory.copy_(now.clone())  # it may be a view of that memory
            tensor.data = memory
            if now is not tensor:
                setattr(module, name, tensor)
        return dropped

    def changed(self) -> bool:
        return not torch.equal(self._before, self._checksums())

    def _checksums(self) -> Tensor:
        """uint8. Wrapping sums of 64-bit words, which need no temporary memory to speak of."""
        parts = []
        for memory in self._memory.values():
            raw = memory.as_strided((memory.numel(),), (1,)).view(torch.uint8)
            whole = len(raw) - len(raw) % (8 * _LANES)
            if whole:
                parts.append(raw[:whole].view(torch.int64).view(-1, _LANES).sum(0).view(raw.dtype))
            parts.append(raw[whole:])
        return torch.cat(parts)
