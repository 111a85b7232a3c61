"""What a model can be asked to do, and the error for asking it anything else."""

from collections.abc import Sequence
from typing import Literal

from hotloop.protocol.errors import InvalidRequestError

PoolingTask = Literal["embed", "classify", "score", "token_embed", "token_classify"]
Task = Literal["generate", "transcription"] | PoolingTask

_WAYS_TO_GAIN = {
    "embed": "convert='embed' makes a decoder or a classifier embed instead",
    "classify": "that takes a checkpoint with a sequence-classification head",
    "score": "that takes an embedding model, or a classifier with one label",
}


def check_task(task: str, supported: Sequence[str], model: str, has_media: bool) -> None:
    if task not in supported:
        advice = f"; {_WAYS_TO_GAIN[task]}" if task in _WAYS_TO_GAIN and not has_media else ""
        raise InvalidRequestError(
            "model", f"{model} supports {', '.join(supported)}, but not {task!r}{advice}"
        )
