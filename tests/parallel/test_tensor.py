"""A model whose products are split among ranks gives what transformers gives."""

import collections
import random
import threading
from unittest import mock

import msgspec
import pytest
import torch

from hotloop import CheckpointError, ConfigError
from hotloop.core import startup
from hotloop.worker import checkpoint, tensor_files
from hotloop.worker.parallel.group import Group
from hotloop.worker.processors import LogitsProcessor
from tests.engine.support import (
    assert_greedy,
    assert_logprobs,
    generate,
    load_reference,
    logits_of,
    random_ids,
    start,
)
from tests.engine.test_speculation import assert_same, run
from tests.parallel.support import split
from tests.support.checkpoints import save_tiny, tiny_config
from tests.support.ranks import thread_ranks
from tests.support.structured import save_tokenizer
from tests.worker.support import Checkpoint

PROMPT = random_ids(50)


@pytest.mark.parametrize(
    ("family", "overrides", "tensor", "stages"),
    [
        *((name, {}, 2, 1) for name in ("llama", "qwen2", "qwen3", "granite", "mixtral")),
        ("mistral", {}, 2, 1),  # one KV head
        ("llama-biased", {"vocab_size": 331}, 4, 1),  # two ranks to a KV head
        ("gpt2", {"vocab_size": 323}, 2, 1),
        ("gpt2", {"n_head": 3, "n_embd": 48}, 3, 1),
        ("gpt2", {"n_layer": 3}, 1, 3),
        ("qwen2", {"vocab_size": 323}, 2, 2),  # tied across stages
        ("qwen3-moe-mixed", {}, 2, 2),
        ("granite-moe", {}, 2, 2),
    ],
    ids=str,
)
def test_ranks_equal_transformers(tmp_path, family, overrides, tensor, stages):
    reference = load_reference(model := save_tiny(tmp_path, family, **overrides))
    every_token = list(range(reference.config.vocab_size))
    with split(model, tensor, stages, max_num_batched_tokens=200) as llm:
        outputs = generate(llm, [every_token], 1, logprobs=3, prompt_logprobs=3)
        assert_greedy(reference, outputs + generate(llm, [PROMPT, [5]], 4, logprobs=3))


def test_every_rank_draws_the_same_under_every_sampling_option(tmp_path):
    model = save_tokenizer(save_tiny(tmp_path))
    with thread_ranks():
        results = run(model, tensor_parallel_size=2, pipeline_parallel_size=2)[0]
    assert_same(results, run(model)[0])


class Whimsical(LogitsProcessor):
    arguments = ("whim",)

    def apply(self, logits, draws):
        logits[:, random.randrange(logits.shape[1])] += 100


def test_ranks_agree_even_if_a_logits_processor_does_not(tiny_llama):
    with split(tiny_llama, 2, 1, logits_processors=[Whimsical]) as llm:
        (output,) = generate(llm, [PROMPT], 6, logprobs=0, extra_args={"whim": True})
    tokens = output.outputs[0].token_ids
    expected = logits_of(load_reference(tiny_llama), PROMPT + tokens[:-1])[-6:].log_softmax(1)
    assert_logprobs(output.outputs[0].logprobs, tokens, expected, 0)


@pytest.mark.parametrize("family", ["llama-biased", "gpt2"])
def test_a_rank_reads_only_what_it_holds(family, tmp_path, monkeypatch):
    """Each open file stands for one rank, and counts the values that leave it."""
    counts, open_file = collections.Counter(), tensor_files.open_file

    class Counted:
        def __init__(self, inner, owner):
            self.inner, self.owner = inner, owner

        def __getattr__(self, name):
            return lambda *args: self.count(getattr(self.inner, name)(*args), name == "get_slice")

        def __getitem__(self, index):
            return self.count(self.inner[index], False)

        def count(self, result, is_lazy):
            counts[self.owner] += result.numel() if isinstance(result, torch.Tensor) else 0
            return Counted(result, self.owner) if is_lazy else result

    monkeypatch.setattr(
        tensor_files, "open_file", lambda path: Counted(open_file(path), threading.get_ident())
    )
    with split(model := save_tiny(tmp_path, family)) as llm:
        held = [sum(p.numel() for p in w.runner.model.parameters()) for w in llm.workers]
    assert sorted(counts.values()) == sorted(held)
    assert max(held) < 0.5 * load_reference(model).num_parameters()


def test_only_the_ends_of_a_pipeline_hold_the_vocabulary(tmp_path):
    with split(save_tiny(tmp_path, num_hidden_layers=3), 1, 3) as llm:
        names = [{slot.name for slot in w.runner.model.slots()} for w in llm.workers]
    outer = [{name for name in each if not name.startswith("layers.")} for each in names]
    assert outer == [{"embed_tokens.weight"}, set(), {"norm.weight", "lm_head.weight"}]


def test_a_layer_takes_two_sums_and_one_rank_takes_none(tiny_llama):
    def collectives(llm):
        with mock.patch.object(Group, "_run", autospec=True, side_effect=Group._run) as calls:
            generate(llm, [PROMPT], 1)
        return [call.args[1] for call in calls.call_args_list if call.args[0].rank == 0]

    with split(tiny_llama, 2, 1) as llm:
        assert collectives(llm) == ["allreduce"] * (1 + 2 * 2) + ["_allgather_base"]
    with start(tiny_llama) as llm:
        assert collectives(llm) == []


def test_batch_invariance_sums_in_the_order_of_the_ranks(tiny_llama, monkeypatch):
    """Only the embedding is all-reduced, and its sum has one term that is not zero."""
    resolve, all_reduce, terms = startup.resolve_config, Group.all_reduce, []

    def invariant(*arguments):  # a CPU's own products are not, so it would be refused
        return msgspec.structs.replace(resolve(*arguments), batch_invariant=True)

    def count_terms(group, tensor):
        terms.append(group.all_gather(tensor).ne(0).sum(0).max())
        all_reduce(group, tensor)

    monkeypatch.setattr(startup, "resolve_config", invariant)
    monkeypatch.setattr(Group, "all_reduce", count_terms)
    with split(tiny_llama, 4, 1) as llm:
        assert_greedy(load_reference(tiny_llama), generate(llm, [PROMPT], 2, logprobs=3))
    assert max(terms) == 1


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_dummy_weights_are_the_same_model_however_it_is_split(family, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    with start(tmp_path, load_format="dummy") as llm:
        llm.save_sharded_state(tmp_path / "whole")
    with (
        split(tmp_path, load_format="dummy") as drawn,
        split(tmp_path / "whole") as read,
    ):
        for ours, theirs in zip(drawn.workers, read.workers, strict=True):
            pairs = zip(ours.runner.model.slots(), theirs.runner.model.slots(), strict=True)
            assert all(a.values.equal(b.values) and a.values.any() for a, b in pairs)


@pytest.mark.parametrize(
    ("family", "settings", "size", "sizes"),
    [
        (
            "llama",
            {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72},
            2,
            "1, 3",
        ),
        ("llama", {"num_attention_heads": 6, "hidden_size": 72}, 3, "1, 2, 6"),
        ("gpt2", {"n_head": 12, "n_embd": 48}, 8, "1, 2, 3, 4, 6, 12"),
        ("qwen3-moe", {"moe_intermediate_size": 6}, 4, "1, 2"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_before_weights_are_fetched(
    family, settings, size, sizes, tmp_path, monkeypatch
):
    def download(args, files, quiet=False):
        assert "model.safetensors" not in files
        return tmp_path

    tiny_config(family, **settings).save_pretrained(tmp_path)
    monkeypatch.setattr(checkpoint, "download", download)
    problem = rf"tensor_parallel_size={size} does not divide .* sizes that do are {sizes}\."
    with pytest.raises(ConfigError, match=problem), split("some/model", size, 1):
        pass


def test_a_tensor_of_the_wrong_shape_is_named_in_the_checkpoints_terms(tmp_path):
    saved = Checkpoint(tmp_path)
    saved.tensors["model.layers.1.mlp.up_proj.weight"] = torch.zeros(48, 64)  # one rank's share
    with pytest.raises(CheckpointError, match=r"up_proj.*implies \[96, 64\]"), split(saved.save()):
        pass
