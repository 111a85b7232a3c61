"""A prefill engine and a decode engine give what one engine gives, or refuse each other."""

import contextlib
import itertools
import socket

import numpy as np
import pytest
import torch
import zmq

from hotloop import ConfigError, EngineArgs, KVTransferConfig
from hotloop.client.fleet.baseline import Baseline
from hotloop.core.connectors import decode
from hotloop.protocol import live, pair
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.params import TokenParams
from hotloop.worker.connectors import lane
from hotloop.worker.connectors.checksum import weights_digest
from hotloop.worker.connectors.pair import Lender
from hotloop.worker.models.slots import Slot
from tests.connectors.support import FAILURES, HITS, Prefilling, counter
from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.engine.test_speculation import NGRAM, PARAMS, assert_same
from tests.live.support import trained
from tests.lora.support import Shelf
from tests.support.ranks import thread_ranks

PROMPTS = [random_ids(17 + 5 * i, seed=i) for i in range(len(PARAMS))]
TEXT = {"skip_tokenizer_init": False, "max_model_len": 96}


@pytest.fixture(scope="module")
def reference(model):
    return load_reference(model)


@pytest.fixture(scope="module")
def expected(model):
    with start(model, **TEXT) as llm:
        return llm.generate(PROMPTS, PARAMS, use_tqdm=False)


def decoding(model, address, options=None, **arguments):
    config = KVTransferConfig.decode(address, **options or {})
    return start(model, kv_transfer_config=config, **arguments)


def moved(llm, reference, seed):
    """The tokens of a new prompt that came from the prefill engine."""
    (output,) = generate(llm, [random_ids(70, seed)], 3, logprobs=3)
    assert_greedy(reference, [output])
    return output.num_cached_tokens


@pytest.mark.parametrize("ranks", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_every_option_gives_one_engines_tokens_and_only_last_blocks_are_recomputed(
    model, address, expected, ranks, monkeypatch
):
    monkeypatch.setattr(lane, "STAGING_BYTES", 17_000)
    with contextlib.ExitStack() as stack:
        with thread_ranks():  # a cache with room for two of the prompts
            stack.enter_context(Prefilling(model, address, num_gpu_blocks_override=8, **ranks))
        with thread_ranks():
            llm = stack.enter_context(decoding(model, address, **TEXT | ranks))
        assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        computed = llm.get_stats().prefill_tokens
        assert not counter(llm, FAILURES)
    # The first asks for prompt_logprobs, and so needs all of its prompt computed where it runs.
    tails = [((len(p) - 1) % 16 + 1) * each.n for p, each in zip(PROMPTS, PARAMS, strict=True)]
    assert computed == len(PROMPTS[0]) + sum(tails[1:])


def test_a_cramped_decode_engine_may_speculate_and_offload_too(model, address, expected):
    features = {"speculative_config": NGRAM, "kv_offloading_size": 0.01}
    with (
        Prefilling(model, address),
        decoding(model, address, num_gpu_blocks_override=9, **TEXT | features) as llm,
    ):
        assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        assert llm.get_stats().preemptions and counter(llm, HITS) > 200


def test_adapters_are_matched_by_content_and_a_refusal_is_computed_here(model, address, tmp_path):
    shelf, lora = Shelf(model, tmp_path), {"enable_lora": True}
    adapters, prompts = [None, shelf.save(), shelf.save()], [random_ids(40)] * 3
    with Prefilling(model, address, **lora), decoding(model, address, **lora) as llm:
        assert [each.num_cached_tokens for each in shelf.check(llm, adapters, prompts)] == [32] * 3
        llm.add_lora(gone := shelf.save())
        (tmp_path / gone.name / "adapter_config.json").unlink()
        assert shelf.check(llm, [gone], prompts[:1])[0].num_cached_tokens == 0


@pytest.fixture(scope="module")
def others(reference, tmp_path_factory):
    """Two checkpoints with other weights."""
    models = [trained(reference, seed) for seed in (1, 2)]
    folders = [str(tmp_path_factory.mktemp("other")) for _ in models]
    for each, folder in zip(models, folders, strict=True):
        each.save_pretrained(folder)
    return list(zip(folders, models, strict=True))


def test_the_handshake_refuses_another_model_or_layout(model, address, others, monkeypatch):
    cases = {
        "block_size is 8 here and 16": {"block_size": 8},
        "dtype is float16 here and float32": {"dtype": "float16"},
        "config.json is": {"hf_overrides": {"rms_norm_eps": 0.1}},
        "tensor_parallel_size is 2 here and 1": {"tensor_parallel_size": 2},
        "does not match: weights is": {"model": others[0][0]},
    }
    with Prefilling(model, address):
        for message, arguments in cases.items():
            with thread_ranks(), pytest.raises(ConfigError, match=message):
                decoding(**{"model": model, "address": address} | arguments)
        monkeypatch.setattr("hotloop.core.connectors.identity.FORMAT_VERSION", 0)
        with pytest.raises(ConfigError, match="format version is 0"):
            decoding(model, address)


def test_the_handshake_compares_the_drafters_weights(model, address, others):
    first, second = (
        {"speculative_config": {"model": folder, "num_speculative_tokens": 1}}
        for folder, _ in others
    )
    with Prefilling(model, address, **first), pytest.raises(ConfigError, match="weights is"):
        decoding(model, address, **second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_checksum_sees_a_change_of_every_sign_or_exponent(dtype):
    weight = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)).to(dtype)
    edits = (weight, -weight, 2 * weight, weight / 2, weight.T, weight.flip(0))
    assert len({weights_digest([Slot("weight", each)]) for each in edits}) == len(edits)


def test_blocks_move_only_while_the_weights_are_equal_whatever_their_versions(
    model, address, reference, others, capsys
):
    (first, _), (second, new) = others
    with (
        Prefilling(model, address, enable_sleep_mode=True) as prefill,
        decoding(model, address) as llm,
    ):
        prefill.call(live.Sleep())
        assert moved(llm, reference, 0) == 0
        prefill.call(live.WakeUp())
        assert moved(llm, reference, 1) == 64
        prefill.call(live.ReloadWeights(first))
        assert llm.reload_weights(second) == 1 and moved(llm, new, 2) == 0
        prefill.call(live.ReloadWeights(second))
        assert moved(llm, new, 3) == 64
    log = capsys.readouterr().err
    assert "the prefill engine is asleep" in log and "does not match: weights is" in log


def test_only_whole_blocks_are_kept_if_a_prefill_rank_dies_midway(
    model, address, reference, monkeypatch
):
    monkeypatch.setattr(lane, "STAGING_BYTES", 1)
    read, turns = Lender._read, itertools.count()

    def read_twice(lender, keys):
        if next(turns) == 2:
            raise zmq.ContextTerminated
        return read(lender, keys)

    monkeypatch.setattr(Lender, "_read", read_twice)
    with Prefilling(model, address), decoding(model, address) as llm:
        assert moved(llm, reference, 0) == 32 and counter(llm, FAILURES) == 1


def test_prompts_are_spread_over_the_prefill_replicas_that_are_up(model, address, reference):
    addresses = [f"{address}{number}" for number in range(3)]
    with (
        Prefilling(model, addresses[0]) as one,
        Prefilling(model, addresses[2]) as two,
        decoding(model, addresses) as llm,
    ):
        outputs = generate(llm, [random_ids(40, seed) for seed in range(4)], logprobs=3)
        assert_greedy(reference, outputs)
        assert [each.core.stats().prefill_tokens for each in (one, two)] == [80, 80]


def two_free_ports():
    while True:
        with (
            contextlib.suppress(OSError, OverflowError),
            socket.create_server(("127.0.0.1", 0)) as a,
        ):
            socket.create_server(("127.0.0.1", a.getsockname()[1] + 1)).close()
            return a.getsockname()[1]


def test_tcp_serves_only_those_who_have_the_key(model, reference, tmp_path, monkeypatch):
    address, keys = f"tcp://127.0.0.1:{two_free_ports()}", {}
    for name in ("right", "wrong"):
        (tmp_path / name).write_text(f"the {name} key, long enough\n")
        keys[name] = {"key_file": str(tmp_path / name)}
    with Prefilling(model, address, keys["right"]) as prefill:
        with decoding(model, address, keys["wrong"]) as llm:
            assert moved(llm, reference, 0) == 0 == prefill.core.stats().prefill_tokens
        monkeypatch.setattr(decode, "_CONNECT_SECONDS", 10)
        with decoding(model, address, keys["right"]) as llm:
            assert moved(llm, reference, 0) == 64


def test_a_bad_order_or_fetch_fails_only_itself(model, address, reference):
    with Prefilling(model, address), zmq.Context() as context, contextlib.ExitStack() as stack:

        def ask(where, frames):
            peer = stack.enter_context(context.socket(zmq.DEALER))
            peer.connect(where)
            peer.send_multipart(frames)
            assert peer.poll(10_000)
            return peer.recv_multipart()

        encode, read = Encoder().encode, Decoder(pair.Greeted | pair.Lent).decode
        identity = read(ask(address, encode(pair.Greet()))).identity
        for tokens, places, problem in [
            ([5] * 20, [(0, 1)], "does not fill"),
            ([5] * 20, [(3, 0)], "does not fill"),
            ([-1] * 20, [(0, 0)], "prompt_token_ids"),
        ]:
            request = NewRequest(0, np.array(tokens, np.int32), TokenParams(seed=0))
            lent = read(ask(address, encode(pair.Order(b"t", identity, request, places, 5))))
            assert lent.count == 0 and problem in lent.problem
        assert "malformed" in read(ask(address, [b"nonsense"])).problem
        for frames in ([b"nonsense"], encode(pair.Fetch([b"never lent"]))):
            assert ask(pair.rank_address(address, 0), frames)[1] == b""
        with decoding(model, address) as llm:
            assert moved(llm, reference, 0) == 64


def test_a_restarted_core_starts_beside_a_prefill_engine_that_has_changed(
    model, address, reference, others
):
    baseline = Baseline(EngineArgs(model, kv_transfer_config=KVTransferConfig.decode(address)))
    with decoding(model, address) as first:
        baseline.config, baseline.is_final = first.config, True
    again = baseline.args_for_core().kv_transfer_config
    with Prefilling(others[0][0], address), start(model, kv_transfer_config=again) as llm:
        assert moved(llm, reference, 0) == 0


def test_the_log_says_why_a_prefill_engine_could_not_load_an_adapter(
    model, address, tmp_path, capsys
):
    adapter = Shelf(model, tmp_path).save(r=8)
    with (
        Prefilling(model, address, enable_lora=True, max_lora_rank=4),
        decoding(model, address, enable_lora=True) as llm,
    ):
        llm.generate([random_ids(70)], lora_request=adapter, use_tqdm=False)
    assert "max_lora_rank" in capsys.readouterr().err
