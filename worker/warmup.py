"""Made-up steps, which compile every kernel and measure the largest step before any request."""

import math

import numpy as np
import torch

from hotloop.kernels import linear_tiles, runtime
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.params import TokenParams
from hotloop.protocol.plan import BlockWrite, Join, PromptScore, StepPlan
from hotloop.worker.runner import Runner
from hotloop.worker.sampler import SCORED_SLICE, SLICE


def made_up_step(config: EngineConfig, counts: list[int], demanding: bool = False) -> StepPlan:
    """A prefill of `counts[row]` tokens for each row, all of whose blocks are block 0."""
    rows = list(range(len(counts)))
    plan = StepPlan(rows=rows, starts=[0] * len(rows), counts=counts, sampled=rows)
    plan.depth = config.most_drafts
    for row, count in enumerate(counts):
        params = TokenParams(seed=0)
        if demanding:  # one slice with the most logprobs shows the peak; more would only pin memory
            params.logprobs = config.max_logprobs if row < SCORED_SLICE else 0
        slot = 0 if demanding and config.lora else None  # an unfilled slot is an empty adapter
        plan.joins.append(Join(row, np.zeros(count, np.int32), count, 0, params, [], [], slot))
        length = count
        if config.speculation and count + 1 + plan.depth <= config.max_model_len:
            plan.proposing.append(row)
            length += plan.depth
        for group, kind in enumerate(config.kv_groups):
            blocks = [0] * math.ceil((kind.keys or length) / kind.block_size)
            plan.block_writes.append(BlockWrite(group, row, 0, blocks))
    if demanding and counts[0] > 1:
        plan.prompt_scores.append(
            PromptScore(0, 1, min(counts[0] - 1, SCORED_SLICE), config.max_logprobs)
        )
    return plan


def largest_step(config: EngineConfig) -> StepPlan:
    """As many tokens and requests as a step can have, with the options that take most memory."""
    counts = [1] * config.max_num_seqs
    spare = config.max_num_batched_tokens - len(counts)
    for row in range(len(counts)):
        more = min(spare, config.max_model_len - 2)
        counts[row] += more
        spare -= more
    return made_up_step(config, counts, demanding=True)


def run(runner: Runner, plan: StepPlan) -> None:
    """Run a made-up step to its end, and leave no trace of it."""
    runner.forward(plan)
    if done := runner.sample().done:
        done.synchronize()
    runner.inputs.rows.logprobs.clear()


def compile_kernels(runner: Runner) -> list[object]:
    """Compile, in parallel, every variant that a step can launch. No Triton kernel runs.

    Variants depend on a count only through its bucket, so one count from each is enough.
    """
    config, inputs = runner.config, runner.inputs
    # Torch's own kernels do run here, and take their indices from these tables.
    for name in ("ids", "positions", "sampled_tokens", "sampled_rows"):
        inputs.tables[name].zero_()
    with runtime.compile_only() as compiled:
        inputs.stage(made_up_step(config, [1]))
        runner.exercise_sampling(_buckets(SLICE))
        runner.exercise(_buckets(config.max_num_batched_tokens))
        if runner.encoder:
            runner.encoder.compile()
    return compiled


def peak_bytes(runner: Runner) -> int:
    """The GPU memory that the largest step takes on top of what is allocated for good."""
    device = runner.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    if runner.encoder:
        runner.encoder.exercise()
    run(runner, largest_step(runner.config))
    if runner.inputs.graph_size(runner.inputs.max_sampled) is None:
        runner.draw(runner.inputs.max_sampled)  # no graph holds its larger slices
    return torch.cuda.max_memory_reserved(device) - before


def _buckets(limit: int) -> list[int]:
    sizes = [1]
    while sizes[-1] < limit:
        sizes.append(min(linear_tiles.bucket(sizes[-1] + 1), limit))
    return sizes
