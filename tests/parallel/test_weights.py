"""Sleep, new weights and export on a model that is split both ways."""

import json
import shutil

import pytest
import torch

from hotloop import CheckpointError, ConfigError, InvalidRequestError, WeightSender
from hotloop.protocol.errors import EngineUnavailableError
from hotloop.worker.export import manifest, saving
from tests.drafters.layouts import make
from tests.engine.support import load_reference
from tests.live.support import SMALL, assert_serves, trained
from tests.parallel.support import split
from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tied"), "qwen2", vocab_size=323)


@pytest.fixture(scope="module")
def old(model):
    return load_reference(model)


@pytest.fixture(scope="module")
def engine(model):
    with split(model, enable_sleep_mode=True, **SMALL) as llm:
        yield llm


@pytest.fixture
def llm(engine, model):
    engine.reload_weights(model)
    return engine


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "granite-moe"])
def test_pushed_weights_equal_transformers(family, tmp_path):
    new = trained(load_reference(save_tiny(tmp_path, family)))
    with split(tmp_path, **SMALL) as llm:
        assert_serves(llm, new, llm.update_weights(new.state_dict()))


def test_sleep_keeps_or_discards_every_ranks_share(llm, old):
    llm.sleep(1)
    llm.wake_up()
    assert_serves(llm, old)
    llm.sleep(2)
    llm.wake_up()
    tensors = (new := trained(old)).state_dict()
    last = {name: tensors.pop(name) for name in ["model.layers.1.mlp.down_proj.weight"]}
    llm.update_weights(tensors)
    with pytest.raises(EngineUnavailableError, match=r"lacks layers.1.mlp.down_proj.weight, bec"):
        assert_serves(llm, new)
    assert_serves(llm, new, llm.update_weights(last))
    llm.reload_weights()
    assert_serves(llm, old)


def test_a_ranks_share_is_not_taken_for_the_whole_tensor(llm, old):
    given = {"model.norm.weight": torch.ones(64), "layers.0.mlp.up_proj.weight": torch.ones(48, 64)}
    with pytest.raises(InvalidRequestError, match=r"the model's is \[96, 64\]"):
        llm.update_weights(given)
    assert_serves(llm, old)


def test_a_trainer_broadcasts_to_every_rank(llm, old):
    with pytest.raises(ConfigError, match="no room for 1 replicas of 4 ranks"):
        llm.init_weight_transfer_engine("127.0.0.1", 1, world_size=2)
    with WeightSender(llm, "127.0.0.1") as sender:
        assert_serves(llm, new := trained(old), sender.send(new.state_dict()))
    llm.close_weight_transfer_engine()


def test_each_worker_loads_its_share_of_whole_tensors(llm, old, tmp_path):
    places = [(each["rank"], each["world_size"]) for each in llm.collective_rpc("get_worker_info")]
    assert places == [(rank, 4) for rank in range(4)]
    shapes = {name.removeprefix("model."): [*t.shape] for name, t in old.named_parameters()}
    for each in llm.collective_rpc("get_weight_shapes"):
        assert {name: list(shape) for name, shape in each.items()} == shapes

    torch.save((new := trained(old)).state_dict(), path := tmp_path / "new.pt")
    llm.sleep(2)
    llm.wake_up()
    llm.collective_rpc(
        lambda worker: worker.rank < 2 and len(worker.load_weights(torch.load(path)))
    )
    with pytest.raises(EngineUnavailableError, match="lacks"):  # the second stage has nothing
        assert_serves(llm, new)
    llm.collective_rpc(lambda worker: len(worker.load_weights(iter(torch.load(path).items()))))
    assert_serves(llm, new)


@pytest.mark.parametrize("kind", ["sharded_state", "tensorizer"])
def test_each_rank_saves_and_opens_its_own_files(kind, llm, old, tmp_path, monkeypatch):
    llm.update_weights((new := trained(old)).state_dict())
    if kind == "tensorizer":
        llm.save_tensorized_model(tmp_path)
    else:
        llm.save_sharded_state(tmp_path, max_size=50_000)
    saved = [json.loads((tmp_path / f"hotloop-rank-{r}.json").read_text()) for r in range(4)]
    files = sorted(name for each in saved for name in each["files"])
    assert all(each["shared"]["layers_by_stage"] == [1, 1] for each in saved)
    assert len(list(tmp_path.iterdir())) == len(files) + 4 + 2  # the manifests and two configs

    opened, verify = [], manifest.verify
    monkeypatch.setattr(manifest, "verify", lambda p, f: opened.append(p.name) or verify(p, f))
    llm.reload_weights()
    llm.reload_weights(tmp_path)
    assert sorted(opened) == files
    assert_serves(llm, new)
    with split(tmp_path, 2, 1, load_format=kind, **SMALL) as again:
        assert_serves(again, new)


def test_a_drafter_borrows_an_embedding_that_another_stage_saved(tmp_path):
    pair = make("eagle")
    arguments = pair.save(tmp_path)
    with split(arguments["model"]) as llm:
        llm.save_sharded_state(tmp_path / "saved")
    with split(**arguments | {"model": tmp_path / "saved"}) as llm:
        assert_serves(llm, pair.target)


def test_shards_that_do_not_belong_together_are_refused(llm, old, tmp_path):
    for name in "ab":
        llm.save_sharded_state(tmp_path / name)
    problem = "saved with tensor_parallel_size=2, but this engine has 1"
    with pytest.raises(CheckpointError, match=problem), split(tmp_path / "a", 1, 2):
        pass
    shutil.copy(tmp_path / "b" / "hotloop-rank-3.json", tmp_path / "a")
    with pytest.raises(CheckpointError, match="are from different saves"):
        llm.reload_weights(tmp_path / "a")
    (tmp_path / "a" / "hotloop-rank-3.json").unlink()
    with pytest.raises(CheckpointError, match=r"hotloop-rank-3\.json is missing"):
        llm.reload_weights(tmp_path / "a")
    assert_serves(llm, old)


def test_a_save_that_fails_on_one_rank_leaves_nothing(llm, tmp_path, monkeypatch):
    def fill_one_disk(tensors, path, metadata, save_file=saving.save_file):
        if "rank-2" in path.name:
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    monkeypatch.setattr(saving, "save_file", fill_one_disk)
    with pytest.raises(OSError, match="No space left"):
        llm.save_sharded_state(tmp_path)
    with pytest.raises(InvalidRequestError, match="%03d for the rank"):
        llm.save_tensorized_model({"tensorizer_uri": tmp_path / "one.tensors"})
    assert not list(tmp_path.iterdir())
