"""The control calls that run a caller's code on the workers, or save their weights."""

import numbers
import os
import reprlib
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotloop.client import io_processors
from hotloop.client.control.base import Awaiting, Steps, control
from hotloop.client.io_processors import IOProcessor
from hotloop.client.pooling.params import PoolingParams
from hotloop.protocol import extend, plugins, validate
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.params import SamplingParams
from hotloop.protocol.plain import pack, unpack

if TYPE_CHECKING:
    from hotloop.client.session import Session
    from hotloop.client.text.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]

_PATTERN = "model-rank-{rank}-part-{part}.safetensors"
_ENGINE_CALLS = ("reload_weights", "update_config", "save_sharded_state", "save_tensorized_model")
"""Methods of vLLM's workers that are the engine's here, since it must know of them."""


class ExtendCalls:
    config: EngineConfig
    engine_args: EngineArgs
    _session: "Session"
    _tokenizer: "Tokenizer | None"

    @control
    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Steps[list[Any]]:
        """Run a named method, or a callable that takes the worker, on each worker of each replica.

        Arguments and results are plain data. Only the engine's starter may send a callable.
        """
        if not isinstance(args, list | tuple):
            raise _wrong("args", "a tuple", args)
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise _wrong("kwargs", "a dict from names to values", kwargs)
        seconds = _seconds(timeout)
        if isinstance(method, str) and method in _ENGINE_CALLS:
            if seconds is not None:
                raise InvalidRequestError("timeout", f"cannot be honoured for {method}")
            yield from getattr(self, method).__wrapped__(self, *args, **kwargs)
            return [None] * self.config.data_parallel_size * self.config.parallel.size
        return (yield from self._call_workers(method, seconds, args, kwargs))

    @control
    def apply_model(self, func: Callable[[Any], Any]) -> Steps[list[Any]]:
        """Run `func` on each worker's model, a `torch.nn.Module`, and return the results."""
        if not callable(func):
            raise _wrong("func", "a callable", func)
        return (
            yield from self._call_workers(lambda worker: func(worker.get_model()), None, (), {})
        )

    @control
    def save_sharded_state(
        self, path: PathLike, pattern: str | None = None, max_size: int | None = None
    ) -> Steps[None]:
        """Save the model to a new or empty folder, with at most `max_size` bytes to a file."""
        if max_size is not None and not (validate.is_integer(max_size) and 0 < max_size < 2**63):
            raise _wrong("max_size", "a positive number of bytes", max_size)
        pattern = _PATTERN if pattern is None else _text("pattern", pattern)
        size = None if max_size is None else int(max_size)
        yield self._save("sharded_state", _local_path("path", path), pattern, size)

    @control
    def save_tensorized_model(self, tensorizer_config: PathLike | Mapping[str, Any]) -> Steps[None]:
        """Save the model to a new or empty folder, with its weights in tensorizer's format.

        Takes the folder, `{"tensorizer_dir": FOLDER}` or `{"tensorizer_uri": FILE_IN_THE_FOLDER}`.
        """
        given = tensorizer_config
        options = dict(given) if isinstance(given, Mapping) else {"tensorizer_dir": given}
        if options.keys() == {"tensorizer_dir"}:
            name = "model.tensors" if self.config.parallel.size == 1 else "model-rank-%03d.tensors"
            folder = _local_path("tensorizer_dir", *options.values())
        elif options.keys() == {"tensorizer_uri"}:
            folder, name = os.path.split(_local_path("tensorizer_uri", *options.values()))
        else:
            expected = "a dict whose one key is tensorizer_dir or tensorizer_uri"
            raise _wrong("tensorizer_config", expected, list(options))
        yield self._save("tensorizer", folder, name, None)

    @cached_property
    def io_processor(self) -> IOProcessor | None:
        """The object of `io_processor_plugin`."""
        kind = io_processors.find_class(self.engine_args)
        tokenizer = self._tokenizer.pretrained if self._tokenizer else None
        return kind(self.config, tokenizer) if kind else None

    def process(
        self,
        prompt: Mapping[str, Any],
        sampling_params: SamplingParams | PoolingParams | None = None,
        request_id: str | None = None,
    ) -> Any:
        """Run `{"data": ...}` through the IO processor and the model, and return its result.

        On `AsyncLLM` it is awaited.
        """
        if self.io_processor is None or not hasattr(self, "generate"):
            raise ConfigError("process needs an LLM or AsyncLLM with io_processor_plugin=NAME")
        run = io_processors.process_async if isinstance(self, Awaiting) else io_processors.process
        request_id = uuid.uuid4().hex if request_id is None else _text("request_id", request_id)
        return run(self, self.io_processor, prompt, sampling_params, request_id)

    def _call_workers(
        self, method: Any, timeout: float | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Steps[list[Any]]:
        try:
            arguments = pack((tuple(args), dict(kwargs)))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError("args", f"cannot be sent: {error}") from None
        if callable(method):
            call = extend.CallWorkers(None, arguments, _pickled(method), self._key, timeout)
        else:
            call = extend.CallWorkers(_text("method", method), arguments, timeout=timeout)
        replicas: list[extend.Returned] = yield call
        for returned in replicas:
            if returned.error is not None:
                raise returned.error.to_exception()
        return [unpack(value) for returned in replicas for value in returned.values]

    @property
    def _key(self) -> bytes:
        return getattr(self._session.transport, "starter_key", b"")

    def _save(
        self, kind: extend.ExportFormat, folder: str, pattern: str, max_size: int | None
    ) -> extend.SaveWeights:
        """The tokenizer is the client's: the engine may never have seen its files or template."""
        with tempfile.TemporaryDirectory(prefix="hotloop-") as scratch:
            if self._tokenizer is not None:
                self._tokenizer.pretrained.save_pretrained(scratch)
            paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
            files = {str(path.relative_to(scratch)): path.read_bytes() for path in paths}
        return extend.SaveWeights(kind, folder, pattern, max_size, files, self._key)


def _pickled(function: Callable[..., Any]) -> bytes:
    import cloudpickle  # keeps `import hotloop` quick

    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        problem = f"cannot be sent, with all that it refers to: {plugins.summary(error)}"
        raise InvalidRequestError("method", problem) from error


def _seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise _wrong("timeout", "a positive number of seconds", timeout)
    return float(timeout)


def _local_path(field: str, path: Any) -> str:
    """Absolute, since the engine may have another working directory."""
    text = _text(field, os.fspath(path) if isinstance(path, os.PathLike) else path)
    if "://" in text:
        raise _wrong(field, "a local path", text)
    return os.path.abspath(os.path.expanduser(text))


def _text(field: str, value: object) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise _wrong(field, "printable text", value)
    return "".join(value)


def _wrong(field: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(field, f"must be {expected}, got {reprlib.repr(value)}")
