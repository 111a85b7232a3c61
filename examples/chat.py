"""Hold a conversation of two turns, using the model's chat template."""

from hotloop import LLM, SamplingParams

params = SamplingParams(temperature=0, max_tokens=32)
messages = [{"role": "system", "content": "Answer in one sentence."}]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for question in ("What is the capital of France?", "And of Italy?"):
        messages.append({"role": "user", "content": question})
        (output,) = llm.chat(messages, params, use_tqdm=False)
        reply = output.outputs[0].text
        messages.append({"role": "assistant", "content": reply})
        print(f"> {question}\n{reply} [{output.num_cached_tokens} prompt tokens were cached]")
