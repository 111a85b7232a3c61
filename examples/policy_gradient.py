"""Teach a small model to write in capitals: generate, sleep, train, wake, update, and again."""

import argparse

import torch
from transformers import AutoModelForCausalLM

from hotloop import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--learning-rate", type=float, default=3e-5)
options = parser.parse_args()


def reward(text: str) -> float:
    return sum(character.isupper() for character in text) / max(len(text), 1)


device = "cuda" if torch.cuda.is_available() else "cpu"
policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
optimizer = torch.optim.Adam(policy.parameters(), lr=options.learning_rate)

with LLM(
    options.model, enable_sleep_mode=True, max_model_len=64, kv_cache_memory_bytes=2**27
) as llm:
    for step in range(options.steps):
        params = SamplingParams(n=16, max_tokens=6, ignore_eos=True, logprobs=0, seed=100 * step)
        (rollout,) = llm.generate("The sign said:", params, use_tqdm=False)
        llm.sleep(level=2)  # The trainer has the memory now, and will send every weight back.

        prompt, samples = rollout.prompt_token_ids, rollout.outputs
        ids = torch.tensor([prompt + sample.token_ids for sample in samples], device=device)
        logits = policy(ids[:, :-1]).logits[:, len(prompt) - 1 :]
        logprobs = logits.log_softmax(-1).gather(2, ids[:, len(prompt) :, None]).sum((1, 2))
        rewards = torch.tensor([reward(sample.text) for sample in samples], device=device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-advantages * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        llm.wake_up(tags=["weights"])
        llm.update_weights(policy.named_parameters())
        llm.wake_up(tags=["kv_cache"])

        # On-policy: the engine sampled from the very distribution that the trainer differentiated.
        sampled = torch.tensor([sample.cumulative_logprob for sample in samples], device=device)
        gap = (sampled - logprobs.detach()).abs().max()
        print(
            f"version {rollout.weights_version:2}  reward {rewards.mean():.3f}  "
            f"logprob gap {gap:.1e}  {samples[0].text!r}"
        )
