"""How many drafts a real model accepts: a smaller model's in chat, and n-gram's in editing.

Run `python -m bench.acceptance`. The figures are counts, so they do not depend on the machine's
speed. Each run is also compared with one that has no drafts.
"""

import argparse
from typing import Any

from bench.report import table
from hotloop import LLM, SamplingParams
from hotloop.client.telemetry.metrics import PREFIX, Counter

CHAT = (
    "Explain why the sky is blue.",
    "Write a Python function that tests whether a number is prime.",
    "Write a short story about a lighthouse keeper.",
    "Give me five tips for a job interview.",
    "What were the causes of the French Revolution?",
    "A train travels 180 km in 2.5 hours. Work out its average speed, step by step.",
    "Write an email that asks a colleague to move a meeting.",
    "How do I bake a loaf of bread?",
)
EDITS = (
    "Correct the spelling in this text, and change nothing else:\n\n"
    "The libary opens at nine on weekdays and at ten on Saturdays. Visitors may borow up to six "
    "books for three weeks, and can renew them twice unless sombody else has asked for them. The "
    "reading room on the second floor is reserved for quiet study, and food is not alowed there.",
    "Rewrite this text with Maria in place of John, and change nothing else:\n\n"
    "John joined the company as an engineer in the spring. Within a year John was leading the "
    "team that maintains the billing system, and customers began to ask for John by name. Next "
    "month John will move to the new office in Lisbon to start a second team.",
    "Rename the variable total to result in this code:\n\n"
    "def average_length(words):\n    if not words:\n        return 0.0\n    total = 0\n"
    "    for word in words:\n        total += len(word.strip())\n    return total / len(words)\n",
    "Put this text in the past tense:\n\n"
    "Every morning the baker unlocks the shop before sunrise and lights the old brick oven. She "
    "weighs the flour, kneads the dough and sets the loaves on a wooden rack by the window. By "
    "seven the first customers are waiting outside, and the street smells of warm bread.",
)
TEMPERATURES = (0, 1)
HEADER = [
    "Drafter",
    "Prompts",
    "Temperature",
    "Accepted / verified",
    "Tokens a step",
    "Same output",
]


def generate(llm: LLM, prompts: tuple[str, ...], temperature: float, tokens: int) -> list[Any]:
    params = [
        SamplingParams(temperature=temperature, max_tokens=tokens, seed=seed)
        for seed in range(len(prompts))
    ]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return [output.outputs[0].token_ids for output in llm.chat(chats, params, use_tqdm=False)]


def counters(llm: LLM) -> list[int]:
    values = {m.name: m.value for m in llm.get_metrics() if isinstance(m, Counter)}
    return [int(values[f"{PREFIX}spec_decode_num_{kind}_tokens"]) for kind in ("accepted", "draft")]


def measure(llm: LLM, plain: LLM, *workload: Any) -> list[str]:
    """A step gives its accepted drafts and one token more. The prompt's step is not counted."""
    before, outputs = counters(llm), generate(llm, *workload)
    accepted, verified = (now - then for now, then in zip(counters(llm), before, strict=True))
    tokens = sum(len(output) - 1 for output in outputs)
    same = sum(a == b for a, b in zip(outputs, generate(plain, *workload), strict=True))
    return [
        f"{accepted} / {verified} ({accepted / max(verified, 1):.0%})",
        f"{tokens / max(tokens - accepted, 1):.2f}",
        f"{same} of {len(outputs)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    engine = {"device": args.device, "max_model_len": 256 + args.tokens}
    engine["num_gpu_blocks_override"] = engine["max_model_len"]  # two engines share the device
    rows = []
    with LLM(args.model, **engine) as plain:
        for drafter, kind, prompts in ((args.drafter, "chat", CHAT), ("ngram", "editing", EDITS)):
            options = {"model": drafter, "num_speculative_tokens": args.drafts, "adaptive": False}
            with LLM(args.model, speculative_config=options, **engine) as llm:
                for temperature in TEMPERATURES:
                    figures = measure(llm, plain, prompts, temperature, args.tokens)
                    rows.append([drafter.split("/")[-1], kind, str(temperature), *figures])
    print(table(HEADER, rows))


if __name__ == "__main__":
    main()
