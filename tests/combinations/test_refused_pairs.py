"""The pairs that docs/limits.md lists are refused at start-up, by an error that says why.

Those that need a particular checkpoint or a supervisor are tested beside their features.
"""

import functools

import pytest

from hotloop import AsyncLLM, ConfigError, EngineArgs, KVTransferConfig
from hotloop.core.resolve import resolve_config
from hotloop.protocol.config import DeviceInfo
from tests.connectors.support import HITS, counter, on_disk
from tests.drafters.layouts import eagle3_from_specforge
from tests.engine.support import start
from tests.fallback import support as fallback
from tests.images import support as images
from tests.pooling import support as pooling
from tests.speech.support import save_whisper
from tests.support.checkpoints import save_tiny
from tests.support.ranks import thread_ranks

_SAVERS = {
    "llama": save_tiny,
    "stablelm": lambda folder: fallback.save(folder, "stablelm"),
    "whisper": save_whisper,
    "bert": lambda folder: pooling.save(folder, "bert"),
    "images": lambda folder: images.save_tiny(folder, "qwen2_5_vl"),
}
NO_CACHE, EMBED = {"enable_prefix_caching": False}, {"runner": "pooling", "convert": "embed"}
OFFLOAD, OWN = {"kv_offloading_size": 0.01}, {"kv_transfer_config": on_disk("unused")}
PREFILL = {"kv_transfer_config": KVTransferConfig.prefill("ipc://unused")}
DECODE = {"kv_transfer_config": KVTransferConfig.decode("ipc://unused")}
EXPERTS, INVARIANT = {"enable_expert_parallel": True}, {"batch_invariant": True}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}

PAIRS = [
    ("llama", INVARIANT, "batch_invariant=True needs a GPU"),
    ("llama", {"cudagraph_capture_sizes": [1]}, "needs a CUDA device"),
    ("llama", EXPERTS, "needs a mixture of experts"),
    ("llama", OFFLOAD | NO_CACHE, "kv_offloading_size needs enable_prefix_caching=True"),
    ("llama", OWN | NO_CACHE, "kv_transfer_config needs enable_prefix_caching=True"),
    ("llama", OWN | EXPERTS | {"enable_eplb": True}, "cannot be used with enable_eplb"),
    ("llama", DECODE | EXPERTS | {"data_parallel_size": 2}, "experts spread over replicas"),
    ("llama", PREFILL, "a prefill engine needs a process of its own"),
    ("llama", {"data_parallel_size": 2}, "cannot be honoured with multiprocess=False"),
    ("llama", EMBED | NGRAM, "speculative_config cannot be honoured"),
    ("llama", EMBED | {"logits_processors": ["a:B"]}, "logits_processors cannot be honoured"),
    ("llama", EMBED | DECODE, "PairConnector cannot be used by a pooling model"),
    ("bert", OFFLOAD, "kv_offloading_size needs a model that can reuse a prefix"),
    ("bert", OWN, "kv_transfer_config needs a model that can reuse a prefix"),
    ("images", EMBED, "takes images or audio, and so cannot pool"),
    ("stablelm", {"tensor_parallel_size": 2}, "tensor_parallel_size=2 .* transformers' own code"),
    ("stablelm", {"pipeline_parallel_size": 2}, "pipeline_parallel_size=2 .* transformers' own"),
    ("stablelm", EXPERTS, "enable_expert_parallel=True .* transformers' own code"),
    ("stablelm", INVARIANT, "batch_invariant=True .* transformers' own code"),
    ("whisper", {"enable_lora": True}, "enable_lora does not work with the speech model"),
    ("whisper", {"pipeline_parallel_size": 2}, "pipeline_parallel_size does not work with"),
    ("whisper", OFFLOAD, "kv_offloading_size does not work with"),
    ("whisper", OWN, "kv_transfer_config does not work with"),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(model):
        _SAVERS[model](folder := tmp_path_factory.mktemp(model))
        return str(folder)

    return folder_of


@pytest.mark.parametrize(("model", "arguments", "reason"), PAIRS)
def test_a_pair_that_cannot_work_is_refused(folder_of, model, arguments, reason):
    with thread_ranks(), pytest.raises(ConfigError, match=reason):
        start(folder_of(model), **arguments)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [({"dtype": "float32"}, "a 16-bit dtype"), (EXPERTS, "with enable_expert_parallel=True")],
)
def test_batch_invariance_has_its_refusals_on_a_gpu_too(tiny_llama, arguments, reason):
    with start(tiny_llama) as llm:
        model, gpu = llm.config.model, DeviceInfo("cuda", "a GPU", 80 * 2**30)
    with pytest.raises(ConfigError, match=reason):
        resolve_config(EngineArgs(tiny_llama, **INVARIANT | arguments), model, gpu, print)


def test_a_speech_model_refuses_a_draft_model(folder_of, tmp_path):
    with start(folder_of("whisper")) as llm:
        drafter = save_tiny(tmp_path, vocab_size=llm.config.model.vocab_size)
    with pytest.raises(ConfigError, match="a draft model cannot hear the audio"):
        start(
            folder_of("whisper"), speculative_config={"model": drafter, "num_speculative_tokens": 2}
        )


def test_eagle3_is_refused_if_it_cannot_read_the_models_layers(tmp_path):
    arguments = eagle3_from_specforge().save(tmp_path)
    fallback.save(tmp_path / "stablelm", "stablelm", num_hidden_layers=3, hidden_size=64)
    with pytest.raises(ConfigError, match="does not let a drafter read its layers"):
        start(**arguments | {"model": str(tmp_path / "stablelm")})


def test_async_llm_is_refused_for_several_ranks_under_a_launcher(tiny_llama):
    launched = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2}
    with pytest.raises(ConfigError, match="need LLM or LLMEngine"):
        AsyncLLM.from_engine_args(EngineArgs(tiny_llama, **launched))


def test_a_pooling_decoder_shares_blocks_through_a_users_connector(tmp_path):
    folder, model = pooling.save(tmp_path / "model", "qwen3", "CausalLM")
    (tmp_path / "blocks").mkdir()
    expected = [pooling.unit(pooling.run(model.model, ids)[-1]) for ids in pooling.PROMPTS]
    with start(folder, **EMBED, kv_transfer_config=on_disk(tmp_path / "blocks")) as llm:
        pooling.encoded(llm)
        assert llm.reset_prefix_cache()
        pooling.assert_close(pooling.encoded(llm), expected)
        assert counter(llm, HITS)
