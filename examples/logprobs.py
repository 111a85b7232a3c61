"""Score a text, and list the likeliest tokens to follow it."""

import math

from hotloop import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=5, prompt_logprobs=0)
    (output,) = llm.generate("The capital of France is", params)

# The first token has nothing before it, and so no logprob.
scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
logprobs = [position[token].logprob for token, position in scored]
print(f"Perplexity: {math.exp(-sum(logprobs) / len(logprobs)):.1f}")

for candidate in output.outputs[0].logprobs[0].values():
    print(f"{candidate.rank}. {candidate.decoded_token!r}: {math.exp(candidate.logprob):.1%}")
