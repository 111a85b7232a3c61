"""Grows or shrinks a group of replicas that share experts, while it serves."""

import dataclasses

from msgspec.structs import replace

from hotloop.client.fleet.agreement import Job
from hotloop.client.fleet.expert_group import ExpertGroup
from hotloop.client.fleet.replica import Replica
from hotloop.protocol import experts
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError, EngineUnavailableError


def rearrange(
    group: ExpertGroup,
    operation: experts.ScaleElasticEP | experts.RebalanceExperts,
    is_draining: bool,
) -> Job[None]:
    """If this raises, the group has its old size, and is serving or restarting."""
    if any(each.is_asleep or each.lacks_weights for each in group.members):
        raise EngineUnavailableError(experts.IMMOVABLE)
    if isinstance(operation, experts.RebalanceExperts):
        experts.need_eplb(group.baseline.args.enable_eplb, "rebalance_experts")
        yield from group.hold()
        yield from group.rebalance()
        return _check(group)
    size, now = operation.replicas, len(group.members)
    if size == now:
        return None
    if is_draining:
        raise EngineUnavailableError("a pause or a sleep is still waiting for requests to finish")
    dataclasses.replace(group.baseline.args, data_parallel_size=size)  # checks the arguments
    if group.fewest_replicas <= size < now:
        return (yield from _shrink(group, size))
    if group.baseline.live.pushed:
        raise EngineUnavailableError(
            f"going from {now} to {size} replicas starts new cores, which cannot read the weights "
            "that were pushed; save them, call reload_weights(), and try again"
        )
    return (yield from _grow(group, size) if size > now else _start_over(group, size))


def _grow(group: ExpertGroup, size: int) -> Job[None]:
    """The group serves while the new cores load."""
    newcomers = group.spares(size)
    try:
        yield from _loading(newcomers)
        for replica in newcomers:
            yield from group.agreement.restore(replica)
            _check_core(replica)
        _check(group)
        yield from group.hold()
        _check(group)
        yield from group.form(group.members + newcomers)
        yield from group.rebalance()
        for replica in newcomers:
            _check_core(replica)
        _check(group)
    except Exception:
        for replica in newcomers:
            replica.stop()
        raise
    for replica in newcomers:
        replica.is_spare = False


def _shrink(group: ExpertGroup, size: int) -> Job[None]:
    """Once the others have their experts, those who leave end as in a crash."""
    yield from group.hold()
    yield from group.rebalance(size)
    _check(group)
    _dismiss(group.members[size:])
    yield from group.form(group.members)


def _start_over(group: ExpertGroup, size: int) -> Job[None]:
    """Each rank needs more slots than it has, so memory has to be planned again."""
    baseline, members, args = group.baseline, group.members, group.baseline.args
    baseline.args, baseline.is_resizing = _resized(args, size), True
    group.disband()
    for replica in members:
        replica.restart()
    _dismiss(members[size:])
    try:
        yield from _loading(members[:size])
    except Exception:
        baseline.args = args
        for replica in members:
            replica.error, replica.is_spare = None, False
            replica.restart()
        raise
    finally:
        baseline.is_resizing = False


def _resized(args: EngineArgs, size: int) -> EngineArgs:
    """A lone rank holds every expert, and none twice."""
    eplb = args.eplb_config
    if eplb and size * args.tensor_parallel_size == 1:
        eplb = replace(eplb, num_redundant_experts=0)
    return dataclasses.replace(args, data_parallel_size=size, eplb_config=eplb)


def _loading(replicas: list[Replica]) -> Job[None]:
    while not all(each.has_loaded for each in replicas):
        if error := next((each.error for each in replicas if each.error), None):
            raise error
        yield


def _dismiss(replicas: list[Replica]) -> None:
    for replica in replicas:
        replica.stop()
        replica.is_spare = True


def _check(group: ExpertGroup) -> None:
    if not group.is_formed:
        crash = group.members[0].status.crash
        raise EngineUnavailableError(f"the group is restarting at its old size, because {crash}")


def _check_core(replica: Replica) -> None:
    if replica.error:
        raise replica.error
    if replica.lacks_weights:
        raise ConfigError(
            f"replica {replica.index} could not read the weights that the others have"
        )
