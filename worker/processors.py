"""Logits processors: plugins that edit the logits of the requests that ask for them."""

import math
import reprlib
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotloop.kernels import row_state as col
from hotloop.kernels.row_state import RowState
from hotloop.protocol import plugins
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError, ErrorInfo, InvalidRequestError, RequestFailedError
from hotloop.protocol.extra_args import checked_copy
from hotloop.protocol.plan import StepPlan
from hotloop.worker.logprobs import upload

GROUP = "hotloop.logits_processors"
_LARGEST = 1e30
"""As for `logit_bias`. An infinite logit would make the others' probabilities NaN."""


class Draws:
    """The tokens about to be drawn, one for each row of the logits. Tensors are on the device.

    Under speculation a request has several draws in a step, some of which are then discarded.
    """

    def __init__(
        self, options: list[Any], rows: Tensor, positions: Tensor, state: RowState, longest: int
    ) -> None:
        self.options = options
        """For each draw, what `prepare` returned for its request."""
        self.positions = positions.long()
        """[draws]: how many tokens, of prompt and output, come before each."""
        self._rows, self._state, self._longest = rows, state, longest

    @cached_property
    def generated(self) -> Tensor:
        """[draws]: how many of those tokens are output."""
        return self.positions - self._state.ints(self._rows, col.PROMPT_LEN)

    @cached_property
    def tokens(self) -> Tensor:
        """[draws, some length]: the prompt and the output so far, and then -1."""
        tokens = self._state.tokens[self._rows, : self._longest].long()
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return tokens.masked_fill_(places >= self.positions[:, None], -1)

    def last(self, count: int) -> Tensor:
        """[draws, count]: the latest tokens, ending with the newest. -1 before the first."""
        places = self.positions[:, None] + torch.arange(-count, 0, device=self._rows.device)
        tokens = self._state.tokens[self._rows[:, None], places.clamp(min=0)].long()
        return tokens.masked_fill_(places < 0, -1)


class LogitsProcessor:
    """The base of every processor. One object serves all the requests of a worker."""

    arguments: ClassVar[tuple[str, ...]] = ()
    """The keys of `extra_args` that it reads. It runs for the requests that give any of them."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self.config, self.device = config, device

    def prepare(self, extra_args: dict[str, Any]) -> Any:
        """Check a request's values for `arguments`, and return its entry of `Draws.options`.

        Raise to refuse the request. A request that is preempted or resumed is prepared again.
        """
        return extra_args

    def apply(self, logits: Tensor, draws: Draws) -> Tensor | None:
        """Edit logits, float32 [draws, vocabulary], in place, or return new ones.

        The result for a draw must depend on nothing but that draw, as it may be asked for twice.
        """
        raise NotImplementedError


class Processors:
    def __init__(self, config: EngineConfig, state: RowState) -> None:
        self.failures: dict[int, ErrorInfo] = {}
        """By row: why a request of this step gets no token. Each step has a new dict."""
        self._state = state
        self._processors = _load(config, state.tokens.device)
        self._drafts = config.most_drafts
        self._options: dict[int, dict[int, Any] | ErrorInfo] = {}
        """For each row with `extra_args`: its options by processor, or why it is refused."""
        self._drawn: list[int] = []
        self._longest = 0

    def stage(self, plan: StepPlan) -> bool:
        """Whether the step's draws need `apply`, and so cannot be replayed from a graph."""
        self.failures = {}
        for join in plan.joins:
            if join.params.extra_args:
                self._options[join.row] = self._prepare(join.params.extra_args)
            else:
                self._options.pop(join.row, None)
        if not self._options:
            return False
        self._drawn = [plan.rows[entry] for entry in plan.sampled]
        used = [entry for entry in plan.sampled if plan.rows[entry] in self._options]
        ends = (plan.starts[entry] + plan.counts[entry] for entry in used)
        self._longest = max(ends, default=0) + self._drafts
        return bool(used)

    def apply(self, logits: Tensor, part: slice, positions: Tensor) -> None:
        """Edit the logits of `plan.sampled[part]`. positions: those of the tokens to be drawn."""
        rows = self._drawn[part]
        users: list[dict[int, Any]] = [{} for _ in self._processors]
        failed: dict[int, ErrorInfo] = {}
        for draw, row in enumerate(rows):
            if isinstance(chosen := self._options.get(row, {}), ErrorInfo):
                failed[draw] = chosen
            else:
                for index, options in chosen.items():
                    users[index][draw] = options
        for processor, draws in zip(self._processors, users, strict=True):
            if not draws or not self._edit(processor, logits, positions, rows, draws):
                continue
            # Nothing was written, so each draw can be tried alone. One that follows a draft may
            # fail where the request will never come, so it must not fail the others of its row.
            for draw, options in draws.items():
                if error := self._edit(processor, logits, positions, rows, {draw: options}):
                    failed.setdefault(draw, error)
        for draw in sorted(failed):
            self.failures.setdefault(rows[draw], failed[draw])
        if failed:
            logits.index_fill_(0, upload(list(failed), logits.device).long(), -math.inf)

    def _prepare(self, extra_args: dict[str, Any]) -> dict[int, Any] | ErrorInfo:
        known = sorted({name for each in self._processors for name in each.arguments})
        if unread := sorted(extra_args.keys() - known):
            problem = f"no logits processor reads {reprlib.repr(unread[0])}; "
            problem += f"this engine's read {', '.join(known)}" if known else "this engine has none"
            return ErrorInfo.of(InvalidRequestError("extra_args", problem))
        options = {}
        for index, processor in enumerate(self._processors):
            if own := {k: v for k, v in extra_args.items() if k in processor.arguments}:
                try:
                    options[index] = processor.prepare(checked_copy(own) or {})
                except BaseException as error:
                    problem = f"{type(processor).__name__} refused them: {plugins.summary(error)}"
                    return ErrorInfo.of(InvalidRequestError("extra_args", problem))
        return options

    def _edit(
        self,
        processor: LogitsProcessor,
        logits: Tensor,
        positions: Tensor,
        rows: list[int],
        draws: dict[int, Any],
    ) -> ErrorInfo | None:
        """Run a processor on a copy of some draws' logits, and keep the result unless it fails."""
        indices = upload([*draws, *(rows[draw] for draw in draws)], logits.device)
        which, their_rows = indices.long().view(2, -1)
        copy, options = logits[which], list(draws.values())
        masked = copy == -math.inf
        batch = Draws(options, their_rows, positions[which], self._state, self._longest)
        try:
            edited = processor.apply(copy, batch)
            edited = copy if edited is None else edited
            if not isinstance(edited, Tensor) or edited.shape != masked.shape:
                raise TypeError(f"apply must give None or a tensor of shape {list(masked.shape)}")
            # What a grammar or another rule has masked stays masked.
            logits[which] = edited.float().clamp(max=_LARGEST).masked_fill_(masked, -math.inf)
        except BaseException as error:
            problem = f"{type(processor).__name__} failed: {plugins.summary(error)}"
            trace = plugins.describe(error).trace
            return ErrorInfo(RequestFailedError.__name__, problem, trace=trace)
        return None


def _load(config: EngineConfig, device: torch.device) -> list[LogitsProcessor]:
    named = [(f"the {GROUP} plugin {k!r}", name) for k, name in plugins.installed(GROUP).items()]
    named += [("logits_processors", name) for name in config.logits_processors]
    classes: dict[Any, str] = {
        plugins.import_class(*each, LogitsProcessor): each[0] for each in named
    }
    processors = []
    for kind, what in classes.items():
        try:
            processors.append(processor := kind(config, device))
        except Exception as error:
            raise ConfigError(f"{what}: {kind.__name__}: {plugins.summary(error)}") from error
        keys = processor.arguments
        if not isinstance(keys, tuple | list) or {type(key) for key in keys} != {str}:
            raise ConfigError(
                f"{what}: {kind.__name__}.arguments must be a tuple of the keys of extra_args "
                f"that it reads, got {keys!r}"
            )
    return processors
