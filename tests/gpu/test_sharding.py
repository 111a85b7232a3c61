"""The features that touch weights, on two real ranks: on two GPUs, on one, or on the CPU."""

import pytest
import torch

from hotloop import LLM
from tests.engine.support import generate, load_reference, logits_of, random_ids
from tests.gpu.test_engine import CRAMPED, ROOMY, checkpoint, traffic
from tests.live.support import trained
from tests.lora.support import EVERYTHING, Shelf

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
PROMPTS = [random_ids(length, seed=length) for length in (1, 9, 70)]


@pytest.fixture(params=DEVICES)
def options(request):
    shared = request.param == "cuda" and torch.cuda.device_count() < 2
    device = "cuda:0,cuda:0" if shared else request.param
    return {"device": device, "tensor_parallel_size": 2, "skip_tokenizer_init": True}


def error(reference, outputs):
    """The mean distance of the chosen tokens' logprobs from the reference's."""
    errors = []
    for output in outputs:
        prompt, made = output.prompt_token_ids, output.outputs[0]
        rows = logits_of(reference, prompt + made.token_ids[:-1])[len(prompt) - 1 :].log_softmax(1)
        chosen = zip(made.token_ids, made.logprobs, rows, strict=True)
        errors += [abs(at[token].logprob - row[token].item()) for token, at, row in chosen]
    return sum(errors) / len(errors)


@pytest.mark.parametrize(("quantization", "bound"), [(None, 0.05), ("fp8", 0.25)])
def test_adapters_sleep_updates_and_a_save(options, quantization, bound, tmp_path):
    shelf = Shelf(model := checkpoint(tmp_path / "model", "qwen3"), tmp_path)
    adapter, new = shelf.save(0.05, target_modules=EVERYTHING), trained(load_reference(model))
    features = {"enable_lora": True, "enable_sleep_mode": True, "quantization": quantization}
    with LLM(model, **options, **features, **ROOMY) as llm:
        for each in (None, adapter):
            outputs = shelf.generate(llm, [each] * 3, PROMPTS, 8)
            assert error(shelf.references[each], outputs) < bound
        llm.sleep(2)
        llm.wake_up()
        where = options["device"].split(",")[0]
        llm.update_weights({name: tensor.to(where) for name, tensor in new.state_dict().items()})
        outputs = generate(llm, PROMPTS, logprobs=0)
        assert error(new, outputs) < min(4 * bound, error(shelf.references[None], outputs) / 2)
        llm.save_sharded_state(tmp_path / "saved")
        llm.reload_weights()
        llm.reload_weights(tmp_path / "saved")
        assert error(new, generate(llm, PROMPTS, logprobs=0)) < 4 * bound


@pytest.mark.parametrize("options", DEVICES[:1], indirect=True)
def test_batch_invariance_holds_across_ranks(options, tmp_path):
    folder = checkpoint(tmp_path, "qwen3")
    prompts, params = traffic(40, logprobs=3, top_p=0.95)

    def run(llm, chosen):
        results = llm.generate(prompts[chosen], params[chosen], use_tqdm=False)
        return [(r.outputs[0].token_ids, r.outputs[0].logprobs) for r in results]

    with LLM(folder, batch_invariant=True, **options, **ROOMY) as llm:
        alone = [run(llm, slice(i, i + 1))[0] for i in range(4)]
    with LLM(folder, batch_invariant=True, **options, **CRAMPED) as llm:
        assert run(llm, slice(None))[:4] == alone
