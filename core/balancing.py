"""Checks the control calls about experts, and reports their load among the metrics."""

from hotloop.core.executor.base import Executor
from hotloop.core.live import Live
from hotloop.core.scheduler import Scheduler
from hotloop.protocol import experts
from hotloop.protocol.errors import ConfigError, EngineUnavailableError
from hotloop.protocol.messages import CallResult
from hotloop.protocol.metrics import Labelled, Measures


class Balancing:
    def __init__(self, scheduler: Scheduler, executor: Executor, live: Live) -> None:
        self._executor, self._live = executor, live
        self._has_eplb = scheduler.config.parallel.eplb is not None
        if self._has_eplb:
            scheduler.metrics.sources.append(self._measure)

    def call(self, operation: experts.Operation) -> CallResult:
        match operation:
            case experts.GetExpertLoad():
                experts.need_eplb(self._has_eplb, "get_expert_load")
                return self._executor.call(operation)
            case experts.RebalanceExperts():
                experts.need_eplb(self._has_eplb, "rebalance_experts")
                if self._live.is_unable:
                    raise EngineUnavailableError(experts.IMMOVABLE)
                return self._executor.call(experts.RebalanceExperts())
        raise ConfigError(
            "scale_elastic_ep needs enable_expert_parallel=True and multiprocess=True"
        )

    def _measure(self, measures: Measures) -> None:
        load = self._executor.call(experts.GetExpertLoad())
        assert isinstance(load, experts.ExpertLoad)
        measures.labelled.append(Labelled("gauge", "expert_load_imbalance", load.imbalance))
        measures.labelled.append(Labelled("counter", "expert_rebalances", load.rebalances))
