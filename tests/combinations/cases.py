"""Draws a case from a seed: an engine's settings, its requests, and what happens when."""

import random
from dataclasses import dataclass

from hotloop import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tests.combinations.features import ROUND, features_of
from tests.combinations.models import ADAPTERS
from tests.support.checkpoints import VOCAB

GRAMMARS = [
    {"regex": "([a-f][0-9][G-K]){6}"},  # a mask that is one position off shows
    {"regex": "(abc[01])+é"},  # n-grams are often right
    {"choice": ["ab12", "abcabc", "é"]},
    {"json": {"type": "array", "items": {"enum": [12, "ab", None]}, "minItems": 3}},
]
ITSELF = "itself"
"""The model as its own drafter. Every draft is then right, unless the drafter's KV is wrong."""
_ABC = [67, 68, 69]
"""The ids of a, b and c. Among so few tokens, even a random drafter is often right."""


@dataclass
class Request:
    prompt: list[int]
    options: dict
    adapter: int | None
    priority: int
    salt: str | None
    follows: int | None
    """An earlier request. Its prompt, and its reply so far, go before this prompt."""

    def params(self, **changes):
        options = self.options | changes
        if grammar := options.pop("grammar", None):
            options["structured_outputs"] = StructuredOutputsParams(**grammar)
        return SamplingParams(**options)


@dataclass
class Case:
    seed: int
    features: dict
    layout: str
    settings: dict
    """The engine's arguments, with a name in place of the drafter's folder."""
    requests: list[Request]
    events: list[tuple]
    """Each is the steps to wait first, a method of `Driver`, and its arguments."""

    @property
    def ranks(self):
        return self.settings["tensor_parallel_size"] * self.settings["pipeline_parallel_size"]

    def __str__(self):
        switched_on = {name: value for name, value in self.features.items() if value}
        return "\n".join(
            [
                f"seed {self.seed}; COMBINATION_SEEDS={self.seed} runs it alone",
                f"features: {switched_on}",
                f"engine: the {self.layout} model, {self.settings}",
                *(f"request {index}: {each}" for index, each in enumerate(self.requests)),
                f"events: {self.events}",
            ]
        )


def draw(seed, scale):
    rng, on = random.Random(seed), features_of(seed)
    layout = rng.choice(["mixed", "mixed", "sliding"]) if on["windows"] else "full"
    settings = _settings(rng, on, scale, groups=1 + (layout == "mixed"))
    stems = [_tokens(rng, scale.context) for _ in range(3)]
    size = 1 if seed < ROUND else 2  # the first round has to be quick
    count = rng.randint(6, 8) * size * scale.crowd
    requests = [_request(rng, on, scale, stems, index, 24 * size) for index in range(count)]
    for request in requests:
        if request.follows is not None and rng.random() < 0.8:  # so that it may find their blocks
            earlier = requests[request.follows]
            request.adapter, request.salt = earlier.adapter, earlier.salt
    return Case(seed, on, layout, settings, requests, _events(rng, on, scale, requests))


def _settings(rng, on, scale, groups):
    block, seqs = rng.choice(scale.block_sizes), rng.choice([2, 8, 8])
    if on["offload"] and not on["preemption"]:
        seqs = 2  # or else nothing would be evicted
    # The engine fits its context to a small cache, so one request can then fill all of it.
    contexts = rng.uniform(0.7, 1.6) if on["preemption"] else seqs
    settings = {
        "block_size": block,
        "num_gpu_blocks_override": round(groups * contexts * scale.context / block),
        "max_num_seqs": seqs,
        "max_num_batched_tokens": rng.choice(scale.chunks) if on["chunking"] else 8 * scale.context,
        "enable_prefix_caching": on["prefix_caching"],
        "async_scheduling": on["async_scheduling"],
        "scheduling_policy": "priority" if on["priorities"] else "fcfs",
        "stream_interval": rng.choice([1, 1, 3]),
        "logprobs_mode": rng.choice(["raw_logprobs", "raw_logprobs", "tempered_logprobs"]),
        "tensor_parallel_size": 1 + on["tensor_parallel"],
        "pipeline_parallel_size": 1 + on["pipeline_parallel"],
        "enable_sleep_mode": on["sleep"],
    }
    if on["lora"]:
        slots = rng.choice(scale.slots)
        settings |= {"enable_lora": True, "max_loras": slots}
        settings["max_cpu_loras"] = rng.choice([slots, len(ADAPTERS)])
    if on["offload"]:
        tokens = rng.choice([4 * block + scale.context, 40 * scale.context])
        settings["kv_offloading_size"] = tokens * scale.token_bytes / 2**30
    if method := on["speculation"]:
        if method == "draft_model" and not (on["lora"] or on["grammars"]):
            method = ITSELF
        settings["speculative_config"] = {
            "model": rng.choice(scale.networks) if method == "hidden_states" else method,
            "num_speculative_tokens": rng.choice(scale.drafts),
            "adaptive": rng.random() < 0.3,
        }
    return settings


def _tokens(rng, count):
    return rng.choices(rng.choice([_ABC, range(3, VOCAB), range(3, VOCAB)]), k=count)


def _request(rng, on, scale, stems, index, longest):
    def wants(feature, chance=0.5):
        return rng.random() < chance and on[feature]

    follows = rng.randrange(index // 2 + 1) if rng.random() < min(index / 12, 0.7) else None
    shared = 0 if follows is not None else rng.choice([0, 16, 48, 64, rng.randint(1, 90)])
    own = rng.choice([0, 1, rng.randint(1, 30 * scale.stretch)])
    prompt = rng.choice(stems)[: shared * scale.stretch] + _tokens(rng, own if shared else own + 1)
    options = {
        "max_tokens": rng.choice([1, *rng.choices(range(2, longest * scale.stretch), k=7)]),
        "temperature": rng.choice([0, 0, 0.7, 1, 8]),
        "seed": rng.getrandbits(40),
        "ignore_eos": rng.random() < 0.5,
        "output_kind": rng.choice([*RequestOutputKind]),
    }
    options |= rng.choice([{}, {}, {}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}])
    if wants("grammars", 0.4):
        options["grammar"] = rng.choice(GRAMMARS)
    elif rng.random() < 0.5:
        options["allowed_token_ids"] = _ABC
    if wants("penalties"):
        options |= _penalties(rng, has_grammar="grammar" in options, most=options["max_tokens"])
    if wants("logprobs"):
        options["logprobs"] = rng.choice([0, 1, 3])
    if wants("prompt_logprobs", 0.35):
        options["prompt_logprobs"] = rng.choice([0, 2])
    if wants("samples", 0.3):
        options["n"] = rng.choice([2, 3])
    if wants("stop_strings", 0.6):
        options["stop"] = rng.sample(["cab", "bbb", "ca", "aa", "c1", "l,", *"3Kuvwxyz"], 8)
        options["include_stop_str_in_output"] = rng.random() < 0.3
    adapter = rng.choice([*ADAPTERS]) if wants("lora", 0.7) else None
    priority = rng.randint(-1, 1) if on["priorities"] else 0
    return Request(prompt, options, adapter, priority, rng.choice([None] * 7 + ["salt"]), follows)


def _penalties(rng, has_grammar, most):
    """With the other options that edit logits. None may leave a request without a token."""
    edits = [
        {"presence_penalty": 1.0},
        {"frequency_penalty": rng.choice([-0.3, 0.5])},
        {"repetition_penalty": 1.5},
        {"logit_bias": {_ABC[0]: 2.0, 200: 4.0}},
    ]
    if not has_grammar:
        edits += [{"bad_words": ["ba", "cca"]}, {"min_tokens": most // 2, "stop_token_ids": [69]}]
    return {name: value for edit in rng.sample(edits, 3) for name, value in edit.items()}


def _events(rng, on, scale, requests):
    """Each upset follows an arrival, so that it finds the engine at work."""
    upsets = []
    if on["aborts"]:
        upsets += [("abort", rng.randrange(4)) for _ in range(3)]
    if on["preemption"] and rng.random() < 0.3:
        upsets.append(("preempt_all",))
    for _ in range(rng.randint(1, 2) if on["sleep"] else 0):
        upsets.append(("sleep", rng.choice([1, 2]), rng.choice(["keep"] * 3 + ["wait", "abort"])))
    if on["crashes"]:
        upsets.append(("crash",))
    if on["crashes"] and on["sleep"] and rng.random() < 0.5:
        upsets[-1] = ("sleep", rng.choice([1, 2]), "keep", "and crash")

    after = {index: [] for index in range(len(requests))}
    for upset in upsets:
        index = rng.randrange(2, len(requests))
        if "crash" in upset or "and crash" in upset:
            _prolong(requests[index], scale)
            after[index][:0] = [(0, "await_token", index), (0, *upset)]
        else:
            after[index].append((rng.randint(0, 6), *upset))
    events = []
    for index, later in after.items():
        steps = rng.choice([0, 0, 0, 1, 3, 3 * index]) * scale.stretch // scale.crowd
        events += [(steps, "add", index), *later]
    return events


def _prolong(request, scale):
    """A core in its own process does not wait for the test, and would finish a short request."""
    request.prompt, request.follows = request.prompt[: 8 * scale.stretch], None
    request.options |= {"max_tokens": 40 * scale.stretch, "ignore_eos": True}
    request.options["output_kind"] = RequestOutputKind.DELTA
    for name in ("stop", "stop_token_ids"):
        request.options.pop(name, None)
    if "grammar" in request.options:
        request.options["grammar"] = GRAMMARS[1]
