"""Plays a case's events on an engine, through its public calls, and joins what comes back."""

from collections import Counter
from dataclasses import dataclass, field

from hotloop import CompletionOutput, EngineUnavailableError, RequestOutputKind
from tests.client.support import assert_idle, core_of
from tests.combinations.cases import Request

_COUNTERS = {
    "drafts": "spec_decode_num_draft_tokens",
    "accepted drafts": "spec_decode_num_accepted_tokens",
    "tokens from the host": "external_prefix_cache_hits",
    "failed loads": "kv_load_failures",
}


@dataclass
class Result:
    request: Request
    prompt: list[int]
    samples: dict[int, CompletionOutput] = field(default_factory=dict)
    prompt_logprobs: list | None = None
    is_complete: bool = False
    may_be_cut: bool = False
    """Whether it was aborted, or was in the engine at a call that fails requests."""

    def add(self, output):
        assert not self.is_complete, "an output after the last"
        if output.error is not None:
            assert self.may_be_cut and isinstance(output.error, EngineUnavailableError), output
        self.is_complete = output.finished and output.error is None
        self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
        for new in output.outputs:
            old = self.samples.get(new.index)
            if old and self.request.options["output_kind"] is RequestOutputKind.DELTA:
                new.text, new.token_ids = old.text + new.text, old.token_ids + new.token_ids
                new.logprobs = None if new.logprobs is None else old.logprobs + new.logprobs
            elif old:
                assert new.token_ids[: len(old.token_ids)] == old.token_ids
                assert new.text.startswith(old.text)
            self.samples[new.index] = new


class Driver:
    def __init__(self, engine, case, models):
        self._engine, self._case, self._models = engine, case, models
        self._live = {}
        self.context = engine.config.max_model_len
        self.results = []
        self.effects = Counter()
        """What really happened, since a feature that is on may still have had nothing to do."""

    def play(self):
        self._compile_grammars()
        for steps, action, *arguments in self._case.events:
            for _ in range(steps):
                self._step()
            getattr(self, action)(*arguments)
        while self._live:
            self._step()
        assert not self._engine.has_unfinished_requests()
        assert_idle(self._engine.get_stats(), self._engine.config)
        self._count()
        assert not self.effects["failed loads"]
        return self

    def add(self, index):
        request, before = self._case.requests[index], []
        if request.follows is not None:
            earlier = self.results[request.follows]
            before = earlier.prompt + (earlier.samples[0].token_ids if 0 in earlier.samples else [])
        room = self.context - max(request.options.get("min_tokens", 0), 1 + 7 * index % 20)
        result = Result(request, (before + request.prompt)[:room])
        self._engine.add_request(
            str(index),
            {"prompt_token_ids": result.prompt, "cache_salt": request.salt},
            request.params(),
            lora_request=self._models.adapter(request.adapter),
            priority=request.priority,
        )
        self.results.append(result)
        self._live[str(index)] = result

    def await_token(self, index):
        while not self.results[index].samples:
            self._step()

    def abort(self, place):
        if self._live:
            name = list(self._live)[-1 - place % len(self._live)]
            self._engine.abort_request(name)
            self._live.pop(name).may_be_cut = True
            self.effects["aborted"] += 1

    def preempt_all(self):
        assert self._engine.reset_prefix_cache(reset_running_requests=True)

    def sleep(self, level, mode, crash=False):
        self._engine.sleep(level, mode)
        self.effects["kept through sleep"] += len(self._live) * (mode == "keep")
        if mode == "abort" or crash:
            for result in self._live.values():
                result.may_be_cut = True
        if crash:
            self.crash()
            assert self._engine.is_sleeping()
        if level == 2:
            self._engine.wake_up(["weights"])
            self._engine.reload_weights()
        self._engine.wake_up()

    def crash(self):
        core_of(self._engine).kill()
        self.effects["begun at a crash"] += sum(bool(each.samples) for each in self._live.values())

    def _compile_grammars(self):
        """For every other seed. Or else the other requests would often end before these begin."""
        for request in self._case.requests if self._case.seed % 2 else ():
            if "grammar" in request.options:
                self._engine.add_request("first", [5], request.params(max_tokens=1))
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def _step(self):
        for output in self._engine.step() if self._live else ():
            self._live[output.request_id].add(output)
            if output.finished:
                del self._live[output.request_id]

    def _count(self):
        stats = self._engine.get_stats()
        metrics = {each.name: each for each in self._engine.get_metrics("")}
        self.effects.update(preemptions=stats.preemptions, cached_tokens=stats.cached_tokens)
        self.effects.update({k: metrics[v].value for k, v in _COUNTERS.items() if v in metrics})
        for result in self.results:
            for sample in result.samples.values():
                self.effects["tokens"] += len(sample.token_ids)
                self.effects["stop strings"] += isinstance(sample.stop_reason, str)
                full = len(result.prompt) + len(sample.token_ids) == self.context
                self.effects["full contexts"] += full
