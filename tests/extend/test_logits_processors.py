"""Logits processors, against transformers' own, and the `extra_args` that drive them."""

import numpy as np
import pytest
import torch

from hotloop import ConfigError, InvalidRequestError, RequestFailedError, SamplingParams
from hotloop.protocol.extra_args import MAX_SIZE
from tests.client.support import assert_idle, greedy
from tests.engine.support import generate, load_reference, random_ids, start
from tests.extend import plugins
from tests.support.replay import triton_path
from tests.support.structured import held_to
from tests.support.triton_device import ON_GPU

PROCESSORS = [plugins.Force, "tests.extend.plugins:NoRepeatPair", "tests.extend.plugins.Breaks"]
PROMPTS = [random_ids(6 + seed, seed) * 2 for seed in range(4)]
FEW = [5, 6, 7, 8, 9, 10, 11, 12]
"""So few tokens that pairs of them would repeat."""


@pytest.fixture(scope="module")
def llm(worded_llama):
    with start(worded_llama, logits_processors=PROCESSORS, skip_tokenizer_init=False) as llm:
        yield llm


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    """For each prompt, what transformers generates: every other one with no repeated pair."""
    reference, results = load_reference(tiny_llama), []
    options = {"max_new_tokens": 24, "do_sample": False, "prefix_allowed_tokens_fn": lambda *_: FEW}
    for index, prompt in enumerate(PROMPTS):
        ids = torch.tensor([prompt])
        plain, unique = (reference.generate(ids, no_repeat_ngram_size=n, **options) for n in (0, 2))
        assert not torch.equal(plain, unique)
        results.append((plain if index % 2 else unique)[0, len(prompt) :].tolist())
    return results


NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": False},
        {"num_gpu_blocks_override": 5, "max_num_batched_tokens": 16},
        {"speculative_config": NGRAM},
    ],
    ids=["sync", "preempted", "speculating"],
)
def test_a_processor_sees_each_requests_newest_tokens(tiny_llama, expected, options):
    extra = [None if index % 2 else {"no_repeat": True} for index in range(len(PROMPTS))]
    params = [greedy(24, allowed_token_ids=FEW, extra_args=each) for each in extra]
    with start(tiny_llama, logits_processors=PROCESSORS, **options) as llm:
        assert tokens_of(llm.generate(PROMPTS, params, use_tqdm=False)) == expected
        assert bool(llm.get_stats().preemptions) == ("num_gpu_blocks_override" in options)


def test_a_failure_takes_only_the_requests_that_cause_it(llm):
    extra = [
        {"break_after": 3},
        {"break_after": 99},
        None,
        {"misshape": 1},
        {"force": -1},
        {"x": 1},
    ]
    params = [greedy(8, extra_args=each) for each in extra]
    outputs = llm.generate([PROMPTS[0]] * 6, params, use_tqdm=False, on_error="return")
    assert tokens_of(outputs[1:3]) == tokens_of(generate(llm, [PROMPTS[0]] * 2))
    for index, kind, text in [
        (0, RequestFailedError, "Breaks failed: RuntimeError: broke after 3"),
        (3, RequestFailedError, "a tensor of shape [1, 320]"),
        (4, InvalidRequestError, "extra_args: Force refused them: ValueError: no token -1"),
        (5, InvalidRequestError, "no logits processor reads 'x'"),
    ]:
        assert isinstance(outputs[index].error, kind) and text in str(outputs[index].error)
    assert_idle(llm.get_stats(), llm.config)


def test_extra_args_are_refused_by_an_engine_without_processors(tiny_llama):
    with start(tiny_llama) as llm, pytest.raises(InvalidRequestError, match="engine has none"):
        generate(llm, [PROMPTS[0]], extra_args={"force": 1})


def test_a_processor_cannot_undo_a_grammars_mask(llm):
    token = llm.get_tokenizer().convert_tokens_to_ids("b")
    params = held_to({"regex": "[0-9][a-c]x"}, top_p=0.9, top_k=5, extra_args={"force": token})
    (output,) = llm.generate("a", params, use_tqdm=False)
    assert output.outputs[0].text[0].isdigit() and output.outputs[0].text[1:] == "bx"


def test_each_sample_and_each_slice_of_logits_is_edited(worded_llama):
    params = [greedy(2, n=50, logprobs=0, extra_args={"force": token}) for token in (7, 8, 9)]
    with start(worded_llama, logits_processors=PROCESSORS, max_num_seqs=150) as llm:
        outputs = llm.generate([[3], [4], [5]], params, use_tqdm=False)
    assert [{t for s in o.outputs for t in s.token_ids} for o in outputs] == [{7}, {8}, {9}]


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
def test_sampling_replays_from_a_graph_unless_a_request_uses_a_processor(tiny_llama):
    options = {"logits_processors": PROCESSORS, "max_num_seqs": 1, "max_num_batched_tokens": 4}
    with triton_path((1,)) as graphs, start(tiny_llama, **options) as llm:
        before = graphs[1].replays
        forced = generate(llm, [[3]], 2, temperature=1, top_p=0.5, extra_args={"force": 7})
        assert tokens_of(forced) == [[7, 7]] and graphs[1].replays == before
        assert tokens_of(generate(llm, [[3]], 2)) != [[7, 7]] and graphs[1].replays == before + 2


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("no_such:Module", "cannot import.*PYTHONPATH"),
        ("tests.extend.plugins:Tools", "not a subclass"),
        ("tests.extend.plugins:Keyless", "Keyless.arguments must be"),
    ],
)
def test_a_bad_processor_stops_the_start(tiny_llama, name, problem):
    with pytest.raises(ConfigError, match=f"logits_processors: .*{problem}"):
        start(tiny_llama, logits_processors=[name])


def test_extra_args_are_copied_as_plain_data():
    given = {"ids": np.arange(2), "map": {np.int64(1): (np.float32(0.5), None)}}
    sent = SamplingParams(extra_args=given).for_engine(0).extra_args
    given["map"].clear()
    assert repr(sent) == repr({"ids": [0, 1], "map": {1: [0.5, None]}})


def circle():
    args = {}
    args["a"] = args
    return args


@pytest.mark.parametrize(
    "args",
    [
        *([1], {1: 2}, {"a": object()}, {"a": float("nan")}, {"a": 2**64}, {"a": "\ud800"}),
        *({"a": {(1,): 2}}, {"a": "x" * MAX_SIZE}, {"a": np.zeros(MAX_SIZE)}, circle()),
    ],
)
def test_extra_args_that_are_not_small_plain_data_are_refused(args):
    with pytest.raises(InvalidRequestError, match=r"^extra_args: "):
        SamplingParams(extra_args=args)


def test_many_samples_get_fewer_extra_args():
    with pytest.raises(InvalidRequestError, match="the limit with this n"):
        SamplingParams(n=1000, extra_args={"a": "x" * 10_000})


def test_a_failure_after_a_draft_that_is_never_reached_fails_nobody(tiny_llama):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    with start(tiny_llama, logits_processors=[plugins.Script], speculative_config=drafts) as llm:
        outputs = generate(
            llm, PROMPTS[:1], 20, ignore_eos=False, extra_args={"script": [9, 9, 7, 2]}
        )
        assert tokens_of(outputs) == [[9, 9, 7, 2]]
        with pytest.raises(RequestFailedError, match="IndexError"):
            generate(llm, PROMPTS[:1], 20, extra_args={"script": [9, 9, 9]})
