"""New weights and pauses across real processes: raw frames, a broadcast, and two replicas."""

import re
import socket

import psutil
import pytest
import torch
import torch.distributed as dist

from hotloop import SamplingParams
from hotloop.client.control import tensors
from hotloop.protocol.errors import EngineUnavailableError, InvalidRequestError, WeightUpdateError
from hotloop.worker.live.group import Group
from hotloop.worker.live.sender import WeightSender
from tests.client.support import assert_at_rest, core_of, drain, python
from tests.engine.support import assert_greedy, generate, random_ids, start
from tests.live.support import PROMPT, assert_serves, greedy, trained
from tests.support.checkpoints import save_tiny
from tests.support.structured import save_tokenizer


@pytest.fixture(scope="module")
def pair(tiny_llama):
    with start(tiny_llama, multiprocess=True, data_parallel_size=2, enable_sleep_mode=True) as llm:
        yield llm


def assert_both_serve(llm, reference, version):
    outputs = generate(llm, [random_ids(20, seed) for seed in range(8)], 3, logprobs=3)
    assert_greedy(reference, outputs)
    assert {output.weights_version for output in outputs} == {version}


def test_tensors_travel_in_bounded_pieces_to_every_replica(pair, new, monkeypatch):
    monkeypatch.setattr(tensors, "_MESSAGE_BYTES", 10_000)
    halved = trained(new).bfloat16()
    sent = {name: tensor.t().contiguous().t() for name, tensor in halved.state_dict().items()}
    batches = list(tensors.batches(list(sent.values()), [None], in_process=False))
    assert max(sum(piece.data.nbytes for piece in batch) for batch in batches) == 10_000
    pair.sleep(level=2)
    pair.wake_up()
    version = pair.update_weights(sent)
    new = trained(new)
    new.load_state_dict(halved.state_dict())
    assert_both_serve(pair, new, version)


def test_an_interrupted_update_leaves_no_mixture_in_service(pair, old, new, monkeypatch):
    def interrupted(given, *rest):
        yield from batches(given[:3], *rest)
        raise KeyboardInterrupt

    batches = tensors.batches
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensors, "batches", interrupted)
        pair.update_weights(new.state_dict())
    with pytest.raises(EngineUnavailableError, match="because an update broke off"):
        generate(pair, [PROMPT])
    assert_both_serve(pair, old, pair.reload_weights())


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_pause_resume_resume_on_two_replicas_with_one_busy(pair, old, mode):
    pair.reload_weights()
    params = SamplingParams(max_tokens=200, temperature=0, ignore_eos=True)
    pair.llm_engine.add_request("busy", PROMPT, params)
    pair.pause_generation(mode)
    pair.pause_generation(mode)
    assert pair.is_paused()
    if mode == "keep":
        assert_at_rest(core_of(pair, 0), core_of(pair, 1))
    else:
        assert pair.get_stats().num_running == 0
    pair.resume_generation()
    pair.resume_generation()
    assert not pair.is_paused()
    tokens = drain(pair.llm_engine)[-1].outputs[0].token_ids
    assert len(tokens) == 200 and tokens[:8] == greedy(old, PROMPT, 8)


@pytest.mark.slow
def test_a_sample_resumed_after_a_crash_keeps_its_tokens_versions(tiny_llama, new, tmp_path):
    new.save_pretrained(tmp_path)
    with start(tiny_llama, multiprocess=True) as llm:
        engine = llm.llm_engine
        engine.add_request("a", PROMPT, SamplingParams(max_tokens=450, ignore_eos=True))
        while not engine.step():
            pass
        llm.pause_generation("keep")
        made = llm.get_stats().generated_tokens
        llm.reload_weights(tmp_path)
        core_of(llm).kill()
        llm.resume_generation()
        versions = drain(engine)[-1].outputs[0].weights_versions
        assert made < 450 and versions == [0] * made + [1] * (450 - made)
        assert_serves(llm, new, version=1)


def test_a_trainer_broadcasts_to_every_replica(pair, old, new):
    def listening():
        processes = [psutil.Process(pid) for pid in (None, *(core_of(pair, r).pid for r in (0, 1)))]
        found = (each for process in processes for each in process.net_connections("tcp"))
        return {each.laddr for each in found if each.status == psutil.CONN_LISTEN}

    before = listening()
    with WeightSender(pair, "127.0.0.1") as sender:
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        assert not dist.is_initialized()
        assert_both_serve(pair, new, sender.send(new.named_parameters()))
        with pytest.raises(InvalidRequestError, match="has shape"):
            sender.send({"model.norm.weight": torch.ones(3)})
        for wrong in (torch.ones(64).numpy(), torch.ones(64, device="meta")):
            with pytest.raises(InvalidRequestError, match=r"must be (a torch.Tensor|dense)"):
                sender.send({"model.norm.weight": wrong})
        with pytest.raises(InvalidRequestError, match="impossible shape"):
            pair.receive_weights(["rotary_emb.inv_freq"], ["float32"], [[2**31 - 1] * 4])
        assert_both_serve(pair, old, sender.send(old.state_dict()))
    pair.close_weight_transfer_engine()
    with pytest.raises(WeightUpdateError, match="init_weight_transfer_engine"):
        pair.receive_weights(["model.norm.weight"], ["float32"], [[64]])


@pytest.mark.parametrize("sent", [0, 3])
def test_a_trainer_that_stops_does_not_hang_the_engine(llm, old, new, monkeypatch, sent):
    sender, broadcast, count = WeightSender(llm, "127.0.0.1", timeout=4), Group.broadcast, [0]

    def stop_early(group, tensor):
        if group is sender._group and (count.append(1) or len(count) > sent + 1):
            llm.get_stats()  # answered only once the engine has given up
            raise KeyboardInterrupt
        broadcast(group, tensor)

    monkeypatch.setattr(Group, "broadcast", stop_early)
    with pytest.raises(KeyboardInterrupt):
        sender.send(new.state_dict())
    if sent:
        with pytest.raises(EngineUnavailableError, match="because an update broke off"):
            generate(llm, [PROMPT])
    else:
        assert_serves(llm, old, version=0)
    with pytest.raises(WeightUpdateError, match="closed"):
        sender.send(new.state_dict())


def test_joining_a_trainer_that_never_answers_fails_in_time(llm, old):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        with pytest.raises(
            WeightUpdateError, match=f"could not join a trainer at 127.0.0.1:{port}"
        ):
            llm.init_weight_transfer_engine("127.0.0.1", port, timeout=0.3)
    assert_serves(llm, old, version=0)


@pytest.mark.slow
def test_the_policy_gradient_example_learns_on_policy(tmp_path, pytestconfig):
    model, script = save_tokenizer(save_tiny(tmp_path)), "examples/policy_gradient.py"
    result = python(pytestconfig.rootpath / script, "--model", model, "--learning-rate", "3e-3")
    rows = re.findall(r"version +(\d+)  reward (\S+)  logprob gap (\S+)", result.stdout)
    assert [int(row[0]) for row in rows] == list(range(12)), result.stderr
    assert float(rows[-1][1]) > float(rows[0][1]) + 0.2
    assert max(float(row[2]) for row in rows) < (1 if torch.cuda.is_available() else 1e-3)
