"""A KV connector that keeps blocks in a folder, so that they outlast the engine.

Run this file to see a second engine find the first one's blocks. To serve with it:

PYTHONPATH=examples hotloop serve MODEL --kv-transfer-config '{
    "kv_connector": "DiskConnector", "kv_connector_module_path": "disk_connector",
    "kv_connector_extra_config": {"folder": "/var/cache/kv"}}'
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from hotloop import LLM, KVConnector, KVShard, KVTransferConfig, SamplingParams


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


def main() -> None:
    prompt = "Paris lies on the Seine. " * 24 + "The capital of France is"
    with tempfile.TemporaryDirectory() as folder:
        config = KVTransferConfig(
            kv_connector="DiskConnector",
            kv_connector_module_path="disk_connector",  # this file, which the engine imports
            kv_connector_extra_config={"folder": folder},
        )
        for name in ("first", "second"):
            with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", kv_transfer_config=config) as llm:
                (output,) = llm.generate(prompt, SamplingParams(temperature=0), use_tqdm=False)
            print(f"The {name} engine found {output.num_cached_tokens} tokens on disk")


if __name__ == "__main__":
    main()
