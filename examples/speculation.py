"""Edit a text with n-gram drafts, which the model verifies several at a time."""

from hotloop import LLM, SamplingParams

TEXT = (
    "The train to Paris leaves at nine in the morning. Passengers should arrive at the station "
    "thirty minutes early, and keep thier tickets until the end of the journey."
)
messages = [{"role": "user", "content": f"Correct the spelling:\n\n{TEXT}"}]
speculation = {"method": "ngram", "num_speculative_tokens": 4}

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config=speculation) as llm:
    (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=48), use_tqdm=False)
    print(output.outputs[0].text)
    for metric in llm.get_metrics():
        if metric.name.endswith(("num_draft_tokens", "num_accepted_tokens")):
            print(metric.name, metric.value)
