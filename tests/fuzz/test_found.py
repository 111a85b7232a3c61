"""The inputs that once crashed or hung something, each with the error that it gets now."""

import asyncio
import contextlib
import functools

import pytest

from hotloop import CheckpointError, ConfigError, EngineArgs, InvalidRequestError, LoRARequest
from hotloop.client.batch.files import BatchFiles
from hotloop.core.engine import EngineCore
from hotloop.protocol import live
from hotloop.protocol.messages import Call
from tests.batch.support import row, write
from tests.engine.support import start
from tests.fuzz import bodies, wire
from tests.fuzz.mutator import differ
from tests.fuzz.subjects import CONFIG, SMALL, SUBJECTS, TWO, Subject, adapter

YARN, POOLING, TOKENIZER = "llama-yarn-mscale", "hotloop-pooling.json", "tokenizer.json"
ROPE, SENTENCES, MODULES = "rope_parameters", "sentence-transformer", "modules.json"
TEMPLATE = {"type": "TemplateProcessing", "pair": [], "special_tokens": {}}
TEMPLATE["single"] = [{"SpecialToken": {"id": "absent", "type_id": 0}}]

FILES = {
    "a lone surrogate": (YARN, CONFIG, {"unused": "\ud800"}, "config.json is not valid JSON"),
    "a billion layers": (YARN, CONFIG, {"num_hidden_layers": 2**30}, "1024.*num_hidden_layers"),
    "a base of one": (YARN, CONFIG, {(ROPE, "rope_theta"): 1.0}, "rope_theta cannot be 1"),
    "a vanishing number": (YARN, CONFIG, {(ROPE, "beta_fast"): 5e-324}, "beta_fast"),
    "an endless stretch": (YARN, CONFIG, {(ROPE, "factor"): 1e30}, "a context of 6.4e.31"),
    "a billion of transformers' layers": (
        "fallback",
        CONFIG,
        {"num_hidden_layers": 2**30},
        "its num_hidden_layers is 1073741824",
    ),
    "a tensor beyond counting": (
        "qwen2_5_vl",
        CONFIG,
        {("vision_config", "hidden_size"): 2**30},
        "implies a tensor of shape",
    ),
    "heads that do not divide": ("gpt2", CONFIG, {"n_head": 5}, "multiple of n_head"),
    "a billion labels": ("bert", CONFIG, {"num_labels": 2**30}, "num_labels"),
    "a causal encoder": ("exported-pooler", POOLING, {("pooling", "causal"): True}, "causal is"),
    "another width": ("exported-pooler", POOLING, {("pooling", "width"): 1}, "width is 1, but"),
    "a negative width": (
        "exported-pooler",
        POOLING,
        {("pooling", "head", 0, "outputs"): -1},
        "outputs",
    ),
    "a null in a module's path": (SENTENCES, MODULES, {(2, "path"): "2_\0"}, "null byte"),
    "an overlong module path": (SENTENCES, MODULES, {(3, "path"): "x" * 300}, "name too long"),
    "a far token id": ("byte-level", TOKENIZER, {("model", "vocab", "a"): 2**30}, "has the id"),
    "merges without their prefix": (
        "byte-level",
        TOKENIZER,
        {("model", "continuing_subword_prefix"): "a"},
        "lacks the prefix 'a'",
    ),
    "a panic in the tokenizer": ("byte-level", TOKENIZER, {"post_processor": TEMPLATE}, "no entry"),
}
PATTERNS = {
    "backtracking": (r"(.|\w|[a-z])+\d", "takes more than"),
    "a huge count": ("a{99999999999}", "repeats too often"),
    "deep nesting": ("(" * 5000, "is not a pattern"),
}
LAST = 2**64 - 1
CALLS = {
    "a reload to the last version": (live.ReloadWeights(version=LAST), "version: must be at most"),
    "an update to it": (live.BeginUpdate(1, [], LAST), "version: must be at most"),
    "restoring it": (live.Restore(live.LiveState(weights_version=LAST)), "version: must be at"),
    "an overlong name": (live.ReloadWeights("x" * 300), "is not a folder"),
}


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return functools.cache(lambda name: SUBJECTS[name](tmp_path_factory.mktemp("subject")))


def changed(subject, file, changes):
    return subject.holding(file, subject.encode(file, differ(subject.read(file), changes)))


@pytest.mark.parametrize(("name", "file", "changes", "problem"), FILES.values(), ids=FILES)
def test_a_checkpoint_is_refused_for(name, file, changes, problem, subjects):
    with changed(subjects(name), file, changes), pytest.raises(CheckpointError, match=problem):
        subjects(name).run()


def test_an_unused_integer_beyond_64_bits_does_not_stop_a_model(subjects):
    with changed(subjects(YARN), CONFIG, {"tokenizer_model_max_length": int(1e30)}):
        subjects(YARN).run()


@pytest.mark.parametrize("model", ["x" * 300, "~nobody-has-this-name/model"], ids=["long", "home"])
def test_a_model_that_cannot_be_a_path_is_refused(model):
    with pytest.raises(CheckpointError, match="is not a folder"):
        start(model)


@pytest.mark.parametrize(("pattern", "problem"), PATTERNS.values(), ids=PATTERNS)
def test_an_adapters_pattern_is_refused_for(pattern, problem, tiny_llama, tmp_path):
    request = LoRARequest("a", 1, adapter(tmp_path / "adapter"))
    subject = Subject(tmp_path / "adapter", [])
    with start(tiny_llama, enable_lora=True) as llm:
        with (
            changed(subject, "adapter_config.json", {"target_modules": pattern}),
            pytest.raises(InvalidRequestError, match=problem),
        ):
            llm.add_lora(request)
        assert llm.generate([5], TWO, lora_request=request, use_tqdm=False)[0].finished


@pytest.mark.parametrize(("operation", "problem"), CALLS.values(), ids=CALLS)
def test_a_call_is_refused_for(operation, problem, tiny_llama):
    core = EngineCore(EngineArgs(tiny_llama, **SMALL), lambda text: None)
    for each in (operation, live.ReloadWeights()):
        core.handle(b"", Call(0, each))
    (_, refused), (_, reloaded) = core.take_messages()
    core.shutdown()
    assert problem in str(refused.error.to_exception()) and not refused.error.trace
    assert reloaded.result.weights_version == 1


def test_weights_from_no_trainer_are_the_callers_error(tmp_path):
    tensors = {"names": ["model.norm.weight"], "dtype_names": ["float32"], "shapes": [[64]]}

    async def run(port):
        group = {"master_address": "127.0.0.1", "master_port": port, "timeout": 0.01}
        async with bodies.served(bodies.text_model(tmp_path), admin_key=["key"]) as (_, http):
            joined = await http.post("/init_weight_transfer_engine", json={"init_info": group})
            return joined, await http.post("/update_weights", json={"update_info": tensors})

    with wire.closed_port() as port:
        joined, updated = asyncio.run(run(port))
    assert joined.status_code == 400 and "could not join a trainer" in joined.text
    assert updated.status_code == 400 and "in no trainer's group" in updated.text


def test_an_output_file_that_is_not_utf_8_is_not_resumed(tmp_path):
    source, output = write(tmp_path / "in", [row("a")]), tmp_path / "out"
    output.write_bytes(b'{"id": "", "custom_id": "", "response": null, "error": null, "\xff": 0}\n')
    with contextlib.ExitStack() as stack, pytest.raises(ConfigError, match="is not the outcome"):
        BatchFiles(stack, str(source), str(output), [])


@pytest.mark.parametrize("value", [2**70, "\ud800"], ids=["wide integer", "lone surrogate"])
def test_an_argument_that_no_message_can_hold_is_refused_by_name(value):
    with pytest.raises(ConfigError, match="hf_overrides"):
        EngineArgs("model", hf_overrides={"hidden_size": value})
