"""The KV group of a decoder that attends to an encoder's output, and what cannot go with it."""

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import KVGroup, ModelInfo
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.speech import SpeechInfo


def cross_groups(args: EngineArgs, model: ModelInfo, block_size: int) -> tuple[KVGroup, ...]:
    """The last of the groups, if there is one. Its layers are numbered after the decoder's own."""
    if "transcription" not in model.tasks:
        return ()
    _refuse_pairs(args, model)
    layers = tuple(range(model.num_layers, 2 * model.num_layers))
    keys = SpeechInfo.of(model).max_source_positions
    return (KVGroup("cross", layers, block_size, causal=False, keys=keys),)


def _refuse_pairs(args: EngineArgs, model: ModelInfo) -> None:
    moved = "cross-attention blocks have no keys to be moved by"
    pairs = {
        "enable_lora": (args.enable_lora, "an adapter would not reach the encoder"),
        "pipeline_parallel_size": (
            args.pipeline_parallel_size > 1,
            "only the first stage has the encoder's output",
        ),
        "kv_transfer_config": (args.kv_transfer_config, moved),
        "kv_offloading_size": (args.kv_offloading_size, moved),
        "speculative_config": (
            model.drafter and model.drafter.method != "ngram",
            "a draft model cannot hear the audio; use method='ngram'",
        ),
    }
    for name, (is_on, reason) in pairs.items():
        if is_on:
            raise ConfigError(f"{name} does not work with the speech model {model.name}: {reason}")
