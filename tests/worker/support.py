"""A checkpoint that a test can rewrite, as another tool might have saved it."""

import json

from safetensors.torch import load_file, save_file

from tests.engine.support import load_reference
from tests.support.checkpoints import save_tiny


class Checkpoint:
    def __init__(self, folder, family="llama", **settings):
        self.folder = folder
        self.reference = load_reference(save_tiny(folder, family, **settings))
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}

    def save(self):
        """Write `config` and `tensors`, and return the folder's path."""
        (self.folder / "config.json").write_text(json.dumps(self.config))
        (self.folder / "model.safetensors").unlink()  # the reference may have it mapped
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        return str(self.folder)
