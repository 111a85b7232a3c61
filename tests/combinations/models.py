"""One random model under three layouts of attention, with its drafters and its adapters."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hotloop import LoRARequest
from tests.drafters import references
from tests.drafters.layouts import Pair
from tests.lora.support import EVERYTHING
from tests.support.checkpoints import VOCAB, randomize, tiny_config, tiny_model
from tests.support.structured import save_tokenizer
from tests.windows.support import FULL, SLIDING

LAYERS = {"full": [FULL, FULL], "mixed": [SLIDING, FULL], "sliding": [SLIDING, SLIDING]}
ADAPTERS = {1: (EVERYTHING, 16), 2: (EVERYTHING[:2], 8), 3: (EVERYTHING[3:7], 5)}
"""By id, the targets and the rank."""


@dataclass(frozen=True)
class Scale:
    """The model's sizes, and the choices that would each compile more kernels on a GPU."""

    sizes: dict
    stretch: int
    """Multiplies every length in tokens."""
    crowd: int
    """Multiplies the number of requests."""
    block_sizes: tuple[int, ...]
    chunks: tuple[int, ...]
    drafts: tuple[int, ...]
    networks: tuple[str, ...]
    slots: tuple[int, ...]
    token_bytes: int
    """Of the KV cache."""

    @property
    def context(self):
        return 96 * self.stretch


TINY = Scale(
    sizes={"hidden_size": 64, "head_dim": 16},
    stretch=1,
    crowd=1,
    block_sizes=(1, 2, 4, 4, 8, 16),
    chunks=(8, 13, 24, 40),
    drafts=(1, 2, 3, 5),
    networks=("eagle", "eagle3", "medusa"),
    slots=(1, 2, 3),
    token_bytes=512,
)


class Models:
    """The folders. bfloat16 holds the weights exactly, so only arithmetic differs in that type."""

    def __init__(self, folder, scale):
        self.scale, self._folder, self._loaded = scale, Path(folder), {}
        self._sizes = scale.sizes | {"max_position_embeddings": scale.context}
        window = {"use_sliding_window": True, "sliding_window": 22 * scale.stretch}
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            for layout, layers in LAYERS.items():
                model = tiny_model("qwen3", layer_types=layers, **window, **self._sizes)
                model.bfloat16().save_pretrained(self.path(layout))
                save_tokenizer(self.path(layout))
            for number, (targets, rank) in ADAPTERS.items():
                self._save_adapter(number, targets, rank)
            for method in scale.networks:
                self._save_network(method, model)
            for weight in model.parameters():  # so it is right often, but not always
                weight *= 1 + 0.1 * torch.randn(weight.shape)
            model.config.layer_types = LAYERS["mixed"]
            model.save_pretrained(self.path("draft_model"))

    def path(self, name):
        return str(self._folder / name)

    def adapter(self, number):
        return LoRARequest(str(number), number, self.path(f"lora-{number}")) if number else None

    def reference(self, layout, adapter, dtype=torch.float32, device="cpu"):
        """transformers' model, under peft if there is an adapter."""
        if (key := (layout, adapter, dtype, device)) not in self._loaded:
            model = AutoModelForCausalLM.from_pretrained(self.path(layout), dtype=torch.float32)
            if adapter:
                with warnings.catch_warnings(action="ignore"):
                    model = PeftModel.from_pretrained(model, self.path(f"lora-{adapter}"))
            for weight in model.parameters():  # RoPE's frequencies stay in float32
                weight.data = weight.data.to(dtype)
            self._loaded[key] = model.to(device).eval()
        return self._loaded[key]

    def _save_adapter(self, number, targets, rank):
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=6, target_modules=targets)
        with warnings.catch_warnings(action="ignore"):
            trained = get_peft_model(copy.deepcopy(self.reference("full", None)), config)
            for name, weight in trained.named_parameters():
                if "lora_" in name:
                    weight.copy_(torch.randn(weight.shape).mul(0.06).bfloat16())
            trained.save_pretrained(self.path(f"lora-{number}"))

    def _save_network(self, method, target):
        config = tiny_config(num_hidden_layers=1, **self._sizes)
        saved, width = config.to_dict(), config.hidden_size
        if method == "eagle":
            network = references.Eagle(config, bias=False)
            saved["bias"] = False
        elif method == "eagle3":
            network = references.Eagle3(config, (0, 1), width, rows=256)
            saved |= {"draft_vocab_size": 256, "eagle_aux_hidden_state_layer_ids": [0, 1]}
        else:
            network = references.Medusa(width, VOCAB, heads=5, layers=1)
            saved = {"medusa_num_heads": 5, "medusa_num_layers": 1}
        tensors = randomize(network, width, seed=1).state_dict()
        Pair(method, target, network, saved, tensors).save(self.path(method))
