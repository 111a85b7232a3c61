"""A worker's part in expert parallelism: joining groups, pacing steps, and rebalancing."""

import contextlib
import sys
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from hotloop.kernels.runtime import ceil_div
from hotloop.protocol import experts
from hotloop.protocol.config import EngineConfig, MemoryReport
from hotloop.protocol.extend import SaveWeights
from hotloop.protocol.messages import CallResult
from hotloop.protocol.plan import StepPlan
from hotloop.worker.addon import Addon
from hotloop.worker.experts.layer import SpreadLayer, Team
from hotloop.worker.experts.load import LoadMeter
from hotloop.worker.experts.placement import rebalanced
from hotloop.worker.experts.shares import starting_placement
from hotloop.worker.extension import Extension
from hotloop.worker.graphs import Graphs
from hotloop.worker.models.moe import Experts
from hotloop.worker.parallel.group import Group, open_store, serve_store
from hotloop.worker.runner import Runner

_NCCL_BYTES = 512 * 2**20


class ExpertParallel(Addon):
    """Until `Regroup` it knows no other replica, so loading and warm-up wait for none."""

    operations = experts.WorkerOperation | SaveWeights

    def __init__(self, runner: Runner, extension: Extension) -> None:
        model, config, ranks = runner.model, runner.config, runner.ranks
        self._runner, self._extension = runner, extension
        self.captures_graphs = config.data_parallel_size > 1  # once the replicas have met
        self._config, self._ranks, self._eplb = config, ranks, config.parallel.eplb
        self._team = Team(ranks.tensor, ranks.replica, config.max_num_batched_tokens)
        self._layers: dict[int, SpreadLayer] = {}
        for index, layer in zip(model.stage, model.layers, strict=True):
            for part in layer.modules():
                if isinstance(part, Experts):
                    placement = starting_placement(part.mixture.experts, config, ranks)
                    self._layers[index] = SpreadLayer(part, self._team, placement, bool(self._eplb))
        self._meter = LoadMeter(self._layers, self._eplb) if self._eplb and self._layers else None
        self._store: Any = None

    def with_reserve(self, memory: MemoryReport) -> MemoryReport:
        """The measured step left out a move's scratch, and what other replicas cost.

        Without EPLB, and with one replica, a change in their number still needs both.
        """
        if not (layer := next(iter(self._layers.values()), None)):
            return memory
        config, mixture, router = self._config, layer.experts.mixture, layer.experts.router
        slots, replicas = len(layer.experts.held), config.data_parallel_size
        scratch = (slots + 1) * sum(tensor[0].nbytes for tensor in layer.tensors.values())
        others = min(max(config.graph_sizes, default=0) * (replicas - 1), self._team.most_tokens)
        in_graphs = others * mixture.top_k * (router.shape[1] + mixture.inner) * router.itemsize
        buffers = _NCCL_BYTES if self._ranks.wiring.backend == "nccl" else 0
        more = scratch + in_graphs + buffers
        return replace(memory, working=memory.working + more, available=memory.available - more)

    def start(self, config: EngineConfig) -> None:
        if self._meter:
            self._meter.forget()

    def before_step(self, plan: StepPlan) -> None:
        if pace := plan.pace:
            self._team.tokens = self._runner.inputs.shared_graph_size(pace) or pace.tokens
        if self._meter and self._eplb:
            is_due, interval = self._meter.step(), self._eplb.log_balancedness_interval
            if self._eplb.log_balancedness and not self._team.rank:
                self._log(self._meter, interval)
            if is_due:
                self._rebalance()

    def call(self, operation: experts.WorkerOperation | SaveWeights) -> CallResult:
        match operation:
            case experts.GetExpertLoad():
                return self._meter.read() if self._meter else experts.ExpertLoad([], 0)
            case experts.RebalanceExperts(replicas):
                self._rebalance(replicas)
            case experts.ServeStore():
                wiring = self._ranks.wiring
                self._store = None if self._ranks.rank else serve_store(wiring.host, wiring.timeout)
                return self._store and f"{wiring.host}:{self._store.port}"
            case experts.Regroup():
                return self._regroup(operation)
            case SaveWeights():
                self._save(operation)
        return None

    def _save(self, save: SaveWeights) -> None:
        """Only the first replica writes, so its ranks need the experts of all."""
        team = self._team
        is_needed = save.step == "write" and team.across.size > 1
        with contextlib.ExitStack() as stack:
            for layer in self._layers.values() if is_needed else ():
                share = range(team.tensor.rank, layer.experts.mixture.experts, team.tensor.size)
                stack.enter_context(layer.showing([] if team.replica else list(share)))
            if not team.replica:
                self._extension.call(save)

    def _rebalance(self, replicas: int | None = None) -> None:
        """Without EPLB nothing is counted, and every expert is taken to be as busy as the next."""
        ranks = replicas and replicas * self._team.tensor.size
        loads = self._meter.close_period(self._team) if self._meter else None
        for index, layer in enumerate(self._layers.values()):
            load = np.ones(layer.experts.mixture.experts) if loads is None else loads[index]
            layer.move(rebalanced(layer.placement[:ranks], load))
        if self._meter:
            self._meter.rebalances += 1

    def _regroup(self, regroup: experts.Regroup) -> experts.Joined:
        team, ranks, runner = self._team, self._ranks, self._runner
        is_alone = regroup.replicas == team.across.size == self._config.data_parallel_size == 1
        if not is_alone:
            _drop_graphs(runner)  # they hold the old group's collectives
        team.across.close()
        store, name = open_store(regroup.store, ranks.wiring.timeout), str(ranks.rank)
        team.across = Group.connect(store, name, team.replica, regroup.replicas, ranks.wiring)
        team.tokens, fewest = 0, 1
        if self._meter:
            self._meter.close_period(team)
        for layer in self._layers.values():
            held = torch.tensor(layer.experts.held, device=runner.device)
            everyones = team.across.all_gather(team.tensor.all_gather(held))
            layer.place(everyones.flatten(0, 1).cpu().numpy())
            fewest = ceil_div(layer.experts.mixture.experts, len(held) * team.tensor.size)
        if self._config.graph_sizes and not is_alone:
            runner.capture_graphs()
        return experts.Joined(fewest)

    def _log(self, meter: LoadMeter, interval: int) -> None:
        if meter.steps % interval == 0:
            imbalance, stage = meter.read().imbalance, self._ranks.pipeline.rank
            text = f"Experts of stage {stage}: balancedness {1 / imbalance:.3f}"
            print(f"{text} after {meter.steps - 1} steps", file=sys.stderr, flush=True)


def _drop_graphs(runner: Runner) -> None:
    if on_gpu := runner.device.type == "cuda":
        torch.cuda.synchronize(runner.device)
    runner.graphs = Graphs()
    if on_gpu:
        torch.cuda.empty_cache()
