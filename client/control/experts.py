"""The control calls about experts that are spread over ranks."""

from hotloop.client.control.base import Steps, control
from hotloop.protocol import experts
from hotloop.protocol.errors import InvalidRequestError


class ExpertCalls:
    @control
    def scale_elastic_ep(
        self, new_data_parallel_size: int, drain_timeout: float = 300
    ) -> Steps[None]:
        """Change the number of replicas that share the experts. No request is lost.

        `drain_timeout` bounds the wait for requests to finish, and none is ever waited for.
        """
        size = new_data_parallel_size
        if type(size) is not int or not 1 <= size <= experts.MOST_REPLICAS:
            problem = f"must be an integer from 1 to {experts.MOST_REPLICAS}, got {size!r}"
            raise InvalidRequestError("new_data_parallel_size", problem)
        yield experts.ScaleElasticEP(size)

    @control
    def get_expert_load(self) -> Steps[experts.ExpertLoad]:
        """How many tokens each expert and each rank has had, and where the experts are."""
        return (yield experts.GetExpertLoad())[0]

    @control
    def rebalance_experts(self) -> Steps[None]:
        """Move experts by the load so far, without waiting for `step_interval` steps."""
        yield experts.RebalanceExperts()
