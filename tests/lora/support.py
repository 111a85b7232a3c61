"""Adapters written by peft, and what peft says of the tokens that an engine made with them."""

import copy
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from hotloop import LoRARequest, SamplingParams
from tests.engine.support import assert_greedy, load_reference, random_ids

PRODUCTS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
EVERYTHING = [*PRODUCTS, "embed_tokens", "lm_head"]


class Shelf:
    """A checkpoint's adapters. Each is a `LoRARequest`, and None stands for the base model."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.references = {None: load_reference(model)}

    def save(self, spread=0.1, safe=True, **config):
        number = len(self.references)
        path = self.folder / f"adapter-{number}"
        config = {"r": 4, "lora_alpha": 6, "target_modules": PRODUCTS} | config
        generator = torch.Generator().manual_seed(number)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            trained = get_peft_model(self._base(), LoraConfig(task_type="CAUSAL_LM", **config))
            for name, weight in trained.named_parameters():
                if "lora_" in name:
                    weight.normal_(0, spread, generator=generator)
            trained.save_pretrained(path, safe_serialization=safe)
            adapter = LoRARequest(path.name, number, path)
            self.references[adapter] = PeftModel.from_pretrained(self._base(), path).eval()
        return adapter

    def generate(self, llm, adapters, prompts=None, max_tokens=5, on_error="raise", **options):
        """Run one request for each adapter, all together."""
        prompts = prompts or [random_ids(9 + 7 * i, seed=i) for i in range(len(adapters))]
        options = {"temperature": 0, "ignore_eos": True, "logprobs": 3} | options
        params = SamplingParams(max_tokens=max_tokens, **options)
        return llm.generate(
            prompts, params, lora_request=adapters, use_tqdm=False, on_error=on_error
        )

    def check(self, llm, adapters, *args, like=None, **options):
        """Compare each request with what peft makes of its adapter, or of its entry in `like`."""
        outputs = self.generate(llm, adapters, *args, **options)
        for adapter, output in zip(like or adapters, outputs, strict=True):
            assert_greedy(self.references[adapter], [output])
        return outputs

    def _base(self):
        return copy.deepcopy(self.references[None])
