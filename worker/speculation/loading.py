"""Finds a drafter's checkpoint, checks it against the target, and builds it."""

from collections.abc import Callable

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DrafterInfo, EngineConfig, ModelInfo
from hotloop.protocol.errors import ConfigError
from hotloop.worker.arena import Arenas
from hotloop.worker.models.base import CausalLM
from hotloop.worker.speculation.models.base import DraftModel


def describe_drafter(
    args: EngineArgs, target: ModelInfo, report: Callable[[str], None]
) -> DrafterInfo:
    assert args.speculative_config
    if args.speculative_config.method != "ngram":
        raise ConfigError("speculative_config: only ngram is supported")
    return DrafterInfo("ngram")


def load_drafter(config: EngineConfig, target: CausalLM, arenas: Arenas) -> tuple[DraftModel, int]:
    """Returns the model and the bytes that it adds to the target's."""
    raise NotImplementedError
