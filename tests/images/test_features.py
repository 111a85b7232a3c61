"""Images beside the engine's other features, and a core that trusts no client."""

import copy
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from msgspec.structs import replace

from hotloop import LoRARequest, SamplingParams
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import make_item
from tests.images.support import IMAGE, greedy, metric, mixed_prompts, picture, prompt, start
from tests.parallel.support import split
from tests.support.checkpoints import randomize

PROMPTS = mixed_prompts()


@pytest.mark.parametrize("own_drafts", [False, True])
def test_positions_stay_right_when_drafts_are_rejected(qwen, own_drafts):
    folder, reference = qwen
    drafter = {"method": "draft_model", "model": folder} if own_drafts else {"method": "ngram"}
    drafter |= {} if own_drafts else {"prompt_lookup_min": 1}
    drafter |= {"num_speculative_tokens": 3, "adaptive": False}
    with start(folder, speculative_config=drafter, max_num_batched_tokens=40) as llm:
        reference.check(PROMPTS, greedy(llm, PROMPTS, 20))
        drafts = metric(llm, "spec_decode_num_draft_tokens")
        assert drafts > metric(llm, "spec_decode_num_accepted_tokens")


def test_ranks_share_a_model_that_reads_images(qwen):
    folder, reference = qwen
    with split(folder, skip_tokenizer_init=False, max_num_batched_tokens=32) as llm:
        reference.check(PROMPTS, greedy(llm, PROMPTS))


def test_new_weights_and_sleep_leave_no_stale_outputs(either):
    folder, reference = either
    changed = copy.deepcopy(reference)
    randomize(changed.model, 64, seed=5)
    with start(folder, enable_sleep_mode=True) as llm:
        greedy(llm, PROMPTS)
        llm.sleep(1)
        llm.wake_up()
        reference.check(PROMPTS, greedy(llm, PROMPTS))
        llm.update_weights(changed.model.state_dict().items())
        changed.check(PROMPTS, greedy(llm, PROMPTS))


def test_an_adapter_of_the_decoder_applies(either, tmp_path):
    folder, reference = either
    adapted = copy.deepcopy(reference)
    targets = r".*(language|text)_model.*(q|v|down)_proj"
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(adapted.model, config).save_pretrained(tmp_path)
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=3)
    with start(folder, enable_lora=True) as llm:
        adapter = LoRARequest("a", 1, str(tmp_path))
        adapted.check(PROMPTS, llm.generate(PROMPTS, params, lora_request=adapter, use_tqdm=False))


def test_the_encoders_budget_bounds_a_step_and_its_cache_turns_over(tiny):
    folder, reference = tiny("idefics3")
    prompts = [prompt(IMAGE, picture(70, 70, seed)) for seed in range(3)]
    with start(folder, max_num_batched_tokens=20, max_num_seqs=4) as llm:
        assert llm.config.encoder_rows == 36  # two tiles, of the thirty
        reference.check(prompts, greedy(llm, prompts))
        assert metric(llm, "encoder_items") == 30


def test_offloaded_blocks_keep_images_apart(qwen):
    folder, reference = qwen
    prompts = [prompt(f"{IMAGE} and some more", picture(40, 40, seed)) for seed in range(3)]
    with start(folder, kv_offloading_size=0.001, num_gpu_blocks_override=16, block_size=4) as llm:
        for each in prompts * 2:
            reference.check([each], greedy(llm, [each], 2))
        assert metric(llm, "external_prefix_cache_hits")


def test_the_core_fails_only_the_request_whose_items_do_not_fit(qwen, monkeypatch):
    folder, reference = qwen
    good = prompt(f"a{IMAGE}b", picture(16, 16))
    with start(folder) as llm:
        (item,) = (ready := llm._builder.prompt(good, None)).media
        wrong = {
            "digest is not": [replace(item, digest=b"x" * 32)],
            "multiple of 8": [replace(item, data=item.data[:9])],
            "must be uint8": [replace(item, data=item.data.astype(np.float32))],
            "limit is 512": [make_item(np.zeros((800, 800, 3), np.uint8), item.scale, item.shift)],
            "3 scales": [replace(item, scale=())],
            "finite": [replace(item, shift=(np.nan,) * 3)],
            "at token 0": [replace(item, start=0)],
            "at token -5": [replace(item, start=-5)],
            "of its own": [item, item],
            "no image fills": [],
        }
        requests = [ready, *(copy.copy(ready) for _ in wrong)]
        for request, media in zip(requests[1:], wrong.values(), strict=True):
            request.media = media
        monkeypatch.setattr("hotloop.client.builder.validate", mock.Mock())  # only the client's
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=3)
        *refused, served = llm.generate(requests[::-1], params, use_tqdm=False, on_error="return")
    reference.check([good], [served])
    for result, words in zip(refused[::-1], wrong, strict=True):
        assert isinstance(result.error, InvalidRequestError) and words in str(result.error)
