"""Hold a model's answers to a JSON schema, to a list of choices and to a regex."""

from hotloop import LLM, SamplingParams, StructuredOutputsParams

person = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
questions = {
    "Describe in JSON: Alice is 31 years old.": StructuredOutputsParams(json=person),
    "What is the capital of France?": StructuredOutputsParams(choice=["Rome", "Paris", "Oslo"]),
    "In which year did the Second World War end?": StructuredOutputsParams(regex=r"\d{4}"),
}

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for question, structure in questions.items():
        params = SamplingParams(temperature=0, max_tokens=64, structured_outputs=structure)
        (output,) = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
        print(f"> {question}\n{output.outputs[0].text}")
