"""Collectives over real gloo groups, against the same arithmetic done in one place."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hotloop.worker.parallel.group import Group, GroupError, Wiring, open_store, serve_store


def together(size, function):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, range(size)))


def connect(address, size, name="group", timeout=60.0):
    wiring = Wiring(timeout=timeout)
    return together(size, lambda r: Group.connect(open_store(address, 60), name, r, size, wiring))


def check_collectives(group, device="cpu", dtype=torch.float32):
    size, rank = group.size, group.rank
    everyone = torch.arange(size * size * 2, device=device).view(size, size, 2).to(dtype)
    for op, expected in (("sum", everyone.sum(0)), ("max", everyone[-1])):
        group.all_reduce(mine := everyone[rank].clone(), op)
        assert mine.equal(expected)
    assert group.all_gather(everyone[rank]).equal(everyone)
    assert group.reduce_scatter(everyone[rank]).equal(everyone.sum(0)[rank])
    group.broadcast(mine := everyone[rank].clone(), size - 1)
    assert mine.equal(everyone[-1])
    if rank > 0:
        group.receive(mine, rank - 1)
        assert mine.equal(everyone[rank - 1])
    if rank < size - 1:
        group.send(everyone[rank], rank + 1).wait()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_collectives_give_what_one_rank_computes(tmp_path, size, dtype):
    groups = connect(f"{tmp_path}/store", size)
    together(size, lambda rank: check_collectives(groups[rank], dtype=dtype))


def test_a_group_that_lost_a_rank_fails_at_once_and_can_be_replaced():
    served = serve_store("127.0.0.1", 60)
    address = f"127.0.0.1:{served.port}"
    staying, leaving = connect(address, 2)
    leaving.close()
    with pytest.raises(GroupError, match="allreduce among the ranks failed"):
        staying.all_reduce(torch.ones(1))
    with pytest.raises(GroupError, match="closed"):
        leaving.all_reduce(torch.ones(1))
    groups = connect(address, 2, "second")
    together(2, lambda rank: check_collectives(groups[rank]))


def test_a_silent_rank_is_waited_for_no_longer_than_the_timeout(tmp_path):
    groups = connect(f"{tmp_path}/store", 2, timeout=4)
    with pytest.raises(GroupError, match="Timed out"):
        groups[0].receive(torch.ones(1), 1)
