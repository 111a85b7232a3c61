"""Steer a model with a logits processor, look inside it, and save it for a later start."""

import tempfile

import torch

from hotloop import LLM, LogitsProcessor, SamplingParams
from hotloop.worker.processors import Draws


class StartWith(LogitsProcessor):
    """Makes the output begin with the tokens in `extra_args["start_with"]`."""

    arguments = ("start_with",)

    def prepare(self, extra_args: dict) -> torch.Tensor:
        ids = extra_args["start_with"]
        if not all(token in range(self.config.model.vocab_size) for token in ids):
            raise ValueError(f"{ids} are not all token ids")
        return torch.tensor([*ids, -1], device=self.device)

    def apply(self, logits: torch.Tensor, draws: Draws) -> None:
        vocabulary = torch.arange(logits.shape[1], device=self.device)
        for row, ids, count in zip(logits, draws.options, draws.generated, strict=True):
            wanted = ids.take(count.clamp(max=len(ids) - 1))
            row.masked_fill_((wanted >= 0) & (vocabulary != wanted), -torch.inf)


def main() -> None:
    # The engine's process imports the class, so it is named by this file's module.
    options = {"logits_processors": ["extend:StartWith"]}
    prompt = "The capital of France is"
    with tempfile.TemporaryDirectory() as folder:
        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **options) as llm:
            extra_args = {"start_with": llm.get_tokenizer().encode(" not London, but")}
            params = SamplingParams(temperature=0, max_tokens=8, extra_args=extra_args)
            print(prompt + llm.generate(prompt, params)[0].outputs[0].text)

            (count,) = llm.apply_model(lambda model: sum(p.numel() for p in model.parameters()))
            print(f"{count:,} parameters")
            llm.save_sharded_state(folder)

        with LLM(folder, load_format="sharded_state") as llm:
            (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=2))
            print(prompt + output.outputs[0].text)


if __name__ == "__main__":
    main()
