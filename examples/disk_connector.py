"""A KV connector that keeps blocks in a folder, so that they outlast the engine.

PYTHONPATH=examples hotloop serve MODEL --kv-transfer-config '{
    "kv_connector": "DiskConnector", "kv_connector_module_path": "disk_connector",
    "kv_connector_extra_config": {"folder": "/var/cache/kv"}}'
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from hotloop import KVConnector, KVShard


class DiskConnector(KVConnector):
    def __init__(self, options: dict[str, Any], shard: KVShard) -> None:
        self.folder = Path(options["folder"], f"rank-{shard.rank}")
        self.folder.mkdir(parents=True, exist_ok=True)

    def load(self, keys: list[bytes], out: np.ndarray) -> int:
        for index, key in enumerate(keys):
            if not (path := self.folder / key.hex()).exists():
                return index
            out[index] = np.fromfile(path, np.uint8).reshape(out[index].shape)
        return len(keys)

    def save(self, keys: list[bytes], blocks: np.ndarray) -> None:
        for key, block in zip(keys, blocks, strict=True):
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(block.data)
            os.replace(file.name, self.folder / key.hex())  # so that nobody reads half a block

    def reset(self) -> None:
        for path in self.folder.iterdir():
            path.unlink(missing_ok=True)
