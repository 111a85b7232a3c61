"""The control calls that every engine answers: its load, its prefix cache and its profiler."""

from msgspec.structs import astuple

from hotloop.client.control.base import Steps, control
from hotloop.protocol.messages import (
    EngineStats,
    GetStats,
    ResetPrefixCache,
    StartProfile,
    StopProfile,
)


class BasicCalls:
    @control
    def get_stats(self) -> Steps[EngineStats]:
        """The engine's load now, and its totals since it started."""
        replicas = yield GetStats()
        fields = zip(*map(astuple, replicas), strict=True)
        return EngineStats(*map(sum, fields))

    @control
    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> Steps[bool]:
        """Forget every cached prefix. Returns False if running requests prevented that."""
        return all((yield ResetPrefixCache(bool(reset_running_requests), bool(reset_connector))))

    @control
    def start_profile(self, profile_prefix: str | None = None) -> Steps[None]:
        """Start recording what `profiler_config` describes."""
        # The core could not decode any other type, and so would never answer.
        yield StartProfile(None if profile_prefix is None else str(profile_prefix))

    @control
    def stop_profile(self) -> Steps[str | list[str] | None]:
        """Stop recording, and return the trace's path if one was written, or each rank's."""
        replicas = yield StopProfile()
        first = replicas[0]
        if first is None or len(replicas) == 1:
            return first
        if isinstance(first, list):  # each replica has several ranks
            return [path for paths in replicas for path in paths]
        return replicas
