"""What would run wrongly through transformers' code is refused at start-up, with the reason."""

import json

import pytest
import torch
from transformers.models.olmo2 import modeling_olmo2 as olmo2

from hotloop import CheckpointError, ConfigError
from hotloop.core import startup
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo
from hotloop.worker import checkpoint
from tests.engine.support import start
from tests.fallback.support import tiny_config

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def describe(folder, config, **arguments):
    """There are no weights, since none are needed to refuse a model."""
    (folder / "config.json").write_text(json.dumps(config))
    args = EngineArgs(str(folder), **arguments)
    return args, checkpoint.describe(args, print)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("mamba", {}, "linear_attention|state-space"),
        ("lfm2", {}, "conv"),
        ("bloom", {}, "attention interface"),
        ("falcon", {"alibi": True}, "ALiBi|attention interface"),
        ("gpt_oss", {}, "attention sinks"),
        ("minicpm3", {}, "unequal sizes"),
        ("llama4_text", {}, "chunked"),
        ("bart", {}, "encoder-decoder"),
        ("olmo2", {"rope_parameters": DYNAMIC}, "depends on the sequence length"),
        ("olmo2", {"is_causal": False}, "not causal"),
        ("olmo2", {"architectures": ["Olmo2ForQuestionAnswering"]}, "architectures"),
    ],
)
def test_a_kind_of_model_that_cannot_run_is_named(model_type, settings, reason, tmp_path):
    with pytest.raises(CheckpointError, match=reason):
        describe(tmp_path, tiny_config(model_type, **settings).to_dict())


@pytest.mark.parametrize(
    ("model_type", "architecture", "reason"),
    [
        ("whisper", "WhisperForConditionalGeneration", "encoder-decoder; with model_impl='auto'"),
        ("bart", "BartForConditionalGeneration", "encoder-decoder$"),
        ("bert", "BertModel", "an encoder; with model_impl='auto'"),
    ],
)
def test_a_model_that_is_no_decoder_is_told_so(model_type, architecture, reason, tmp_path):
    config = {"model_type": model_type, "architectures": [architecture]}
    with pytest.raises(CheckpointError, match=reason):
        describe(tmp_path, config, model_impl="transformers")


def _shifted(forward):
    return lambda self, x: forward(self, x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, -1)))


def _counting(forward):
    return lambda self, x: forward(self, x * (1 + torch.arange(x.shape[1])[:, None] // 4096))


def _stretched(forward):
    def rotate(self, x, position_ids):
        return forward(self, x, position_ids / (1 + position_ids.max() // 256))

    return rotate


def _with_argument(forward):
    return lambda self, *operands, **named: forward(self, *operands, **named, novelty=2)


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        (olmo2.Olmo2MLP, _shifted, "outside attention"),
        (olmo2.Olmo2MLP, _counting, "ignores position_ids"),
        (olmo2.Olmo2RotaryEmbedding, _stretched, "outside attention"),
        (olmo2.Olmo2Attention, _with_argument, r"not understood \(novelty\)"),
    ],
)
def test_code_that_its_config_does_not_give_away_is_caught(
    part, change, reason, tmp_path, monkeypatch
):
    monkeypatch.setattr(part, "forward", change(part.forward))
    config = tiny_config("olmo2").to_dict() | {"changed_by": change.__name__}
    with pytest.raises(CheckpointError, match=reason):
        describe(tmp_path, config)


def test_a_checkpoints_own_modelling_code_is_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "mine.Model"}}
    with pytest.raises(CheckpointError, match="trust_remote_code covers only tokenizers"):
        describe(tmp_path, config, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_impl", ["hotloop", "vllm"])
def test_asking_for_our_own_code_refuses_a_family_that_we_lack(model_impl, tmp_path):
    describe(tmp_path, tiny_config("olmo2").to_dict())
    with pytest.raises(CheckpointError, match="'olmo2' is not supported; supported are"):
        start(str(tmp_path), model_impl=model_impl)


@pytest.mark.parametrize(
    "arguments",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"enable_expert_parallel": True},
        {"batch_invariant": True},
        {"hf_overrides": {"hiden_act": "gelu"}},
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(arguments, tmp_path):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        describe(tmp_path, tiny_config("olmo2").to_dict(), **arguments)


def test_code_that_reads_tensors_on_the_host_runs_without_graphs_and_says_so(tmp_path):
    gpu, said = DeviceInfo("cuda", "a GPU", 2**36), []
    for model_type, eager in (("olmoe", False), ("jetmoe", True)):
        args, model = describe(tmp_path, tiny_config(model_type).to_dict())
        assert startup._fit_to_model(args, model, gpu, said.append).enforce_eager == eager
    (line,) = said
    assert line.startswith("CUDA graphs are off: the model's code uses tensors on the host")
    args.cudagraph_capture_sizes = [1]
    with pytest.raises(ConfigError, match="cudagraph_capture_sizes cannot be honoured"):
        startup._fit_to_model(args, model, gpu, said.append)
