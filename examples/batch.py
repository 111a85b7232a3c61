"""Complete several prompts at once."""

from hotloop import LLM, SamplingParams

prompts = [
    "The capital of France is",
    "def fibonacci(n):",
    "Three things to pack for a hike:",
]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24))

for output in outputs:
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
