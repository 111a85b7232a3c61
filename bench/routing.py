"""How many distinct experts a layer touches in a decode step, which is what its time follows.

Random weights could send every token to the same few experts, and flatter an engine.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench.engines import Hotloop, Transformers
from bench.results import EXPERTS, Figure
from bench.trial import Trial

SETTINGS = {
    "hotloop": {"enforce_eager": True},  # a graph would replay without the Python that counts
    "vllm": {"enable_return_routed_experts": True, "enforce_eager": True},
}
"""Counting slows an engine down, so it has a start of its own."""


def distinct_experts(
    trial: Trial, repeats: int, *, cases: dict[str, tuple[int, int, int, dict[str, Any]]]
) -> list[Figure]:
    """cases: by name, the requests, their tokens in and out, and their sampling options."""
    figures = []
    for name, (batch, prompt, output, sampling) in cases.items():
        run = partial(trial.submit, [(prompt, output)] * batch, **sampling)
        means = []
        for _ in range(repeats):
            if not (counts := _counts(trial, run, batch, prompt)):
                raise RuntimeError(f"no step ran all {batch} requests: the KV cache is too small")
            means.append(sum(counts) / len(counts))
        figures.append(Figure(name, EXPERTS, means, trial.limits.experts_touched(batch)))
    return figures


def _counts(trial: Trial, run: Callable[[], Any], batch: int, prompt: int) -> list[int]:
    """One for each layer of each step that decodes the whole batch."""
    engine = trial.engine
    if isinstance(engine, Hotloop):
        engine.llm.apply_model(_watch_hotloop)
        run()
        (seen,) = engine.llm.apply_model(_stop_watching_hotloop)
    elif isinstance(engine, Transformers):
        seen = _watch_transformers(engine.model, run)
    else:
        return _of_returned_routes([each.routed_experts for each in run().completions], prompt)
    return [distinct for tokens, distinct in seen if tokens == batch]


def _of_returned_routes(routes: list[Any], prompt: int) -> list[int]:
    """vLLM returns [tokens, layers, top_k] for each request, prompt first, and not the steps.

    So a step is taken to be every request's nth generated token.
    """
    import numpy as np

    steps = np.concatenate([each[prompt:] for each in routes], axis=2)
    steps = steps[:, steps.any(axis=(0, 2))]  # a layer without experts reports zeros
    return [len(np.unique(ids)) for step in steps for ids in step]


def _note(seen: list[tuple[int, int]], ids: Any) -> None:
    seen.append((len(ids), len(ids.unique())))


def _watch_hotloop(model: Any) -> None:
    def route(original: Callable[..., Any], *args: Any) -> Any:
        routes = original(*args)
        _note(model.seen_routes, routes.ids)
        return routes

    model.seen_routes = []
    for experts in _hotloop_experts(model):
        experts.route = partial(route, experts.route)


def _stop_watching_hotloop(model: Any) -> list[tuple[int, int]]:
    for experts in _hotloop_experts(model):
        del experts.route
    return vars(model).pop("seen_routes")


def _hotloop_experts(model: Any) -> list[Any]:
    from hotloop.worker.models.moe import Experts

    return [module for module in model.modules() if isinstance(module, Experts)]


def _watch_transformers(model: Any, run: Callable[[], Any]) -> list[tuple[int, int]]:
    """Its experts are called with the hidden states, the ids and the weights."""
    seen: list[tuple[int, int]] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: _note(seen, args[1]))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    run()
    for hook in hooks:
        hook.remove()
    return seen
