"""Train a small adapter with peft, then run it beside the base model in one batch.

The training needs pip install peft. Running an adapter does not.
"""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotloop import LLM, LoRARequest, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


def train(text: str, folder: str) -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(10):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


with tempfile.TemporaryDirectory() as folder:
    train(f"{PROMPT} a well-kept secret.", folder)
    adapters = [None, LoRARequest("secretive", 1, folder)]
    params = SamplingParams(temperature=0, max_tokens=6)
    with LLM(MODEL, enable_lora=True) as llm:
        for output in llm.generate([PROMPT] * 2, params, lora_request=adapters, use_tqdm=False):
            name = output.lora_request.name if output.lora_request else "base"
            print(f"{name}: {PROMPT}{output.outputs[0].text}")
