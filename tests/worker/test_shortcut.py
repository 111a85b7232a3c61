"""Few tokens on a CPU take the numpy loop only where it computes what the modules would."""

import pytest

from hotloop.worker.models import FAMILIES
from hotloop.worker.models.llama import Layer, Llama
from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.support.checkpoints import save_tiny
from tests.windows import support as windows


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each pass through a layer's modules."""
    seen, finish = [], Layer.finish

    def spy(layer, stream, heads):
        seen.append(len(heads))
        finish(layer, stream, heads)

    monkeypatch.setattr(Layer, "finish", spy)
    return seen


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "granite", "phi4-mini", "mistral"])
def test_prompts_and_decodes_equal_transformers_without_the_modules(family, tmp_path, calls):
    model = (windows.save if family in windows.FAMILIES else save_tiny)(tmp_path, family)
    with start(model, max_num_batched_tokens=8, max_num_seqs=3) as llm:
        calls.clear()
        prompts = [random_ids(length, length) for length in (1, 13, 70)]
        outputs = generate(llm, prompts, 20, logprobs=3)
        outputs += generate(llm, [random_ids(20)], 3, logprobs=3, prompt_logprobs=3)
    assert not calls
    assert_greedy(load_reference(model), outputs)


@pytest.mark.parametrize(
    "option", [{"quantization": "fp8"}, {"dtype": "bfloat16"}, {"enable_lora": True}], ids=str
)
def test_what_it_cannot_compute_goes_through_the_modules(tiny_llama, calls, option):
    with start(tiny_llama, **option) as llm:
        calls.clear()
        generate(llm, [[5]], 3)
    assert calls == [1] * 6


def test_a_relative_of_llama_keeps_what_it_changed(tiny_llama, monkeypatch):
    class WithGelu(Llama):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for layer in self.layers:
                layer.gate_up.gelu = True

    monkeypatch.setitem(FAMILIES, "llama", WithGelu)
    with start(tiny_llama) as llm:
        outputs = generate(llm, [[5, 6]], logprobs=3)
    assert_greedy(load_reference(tiny_llama, hidden_act="gelu_pytorch_tanh"), outputs)


def test_a_callers_hook_sees_every_token(tiny_llama):
    def watch(model):
        model.seen = []
        model.layers[1].qkv.register_forward_hook(lambda _, x, y: model.seen.append(len(y)))

    with start(tiny_llama) as llm:
        llm.apply_model(watch)
        generate(llm, [[5, 6]], 3)
        assert llm.apply_model(lambda model: model.seen) == [[2, 1, 1]]
