"""Checkpoints with tokenizers, and checks that the client's tests share."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoTokenizer, LlamaTokenizer

from hotloop import SamplingParams
from tests.support.checkpoints import SMOLLM, tiny_model

ROOT = Path(__file__).parents[2]
CONTEXT = 512
LONG_CONTEXT = {"hf_overrides": {"max_position_embeddings": 32768}, "max_model_len": 32768}

BOS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def greedy(max_tokens=8, **options):
    """Exactly `max_tokens` likeliest tokens."""
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def endless(**options):
    """With `LONG_CONTEXT`, a request that outlasts any test."""
    return SamplingParams(max_tokens=None, ignore_eos=True, **options)


def sentencepiece_tokenizer():
    """Llama 2's kind: spaces as U+2581, byte fallback, and a BOS that it and its template add.

    It has fewer tokens than the tiny models have embedding rows.
    """
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += "▁abdeghlnoruw"
    merges = []
    for word in ("▁red", "▁green", "▁blue", "▁hello"):
        for length in range(1, len(word)):
            merges.append((word[:length], word[length]))
            tokens.append(word[: length + 1])
    vocab = {token: index for index, token in enumerate(tokens)}
    return LlamaTokenizer(vocab, merges, add_bos_token=True, chat_template=BOS_TEMPLATE)


def save_reciter(folder, texts):
    """A model with SmolLM2's tokenizer that goes on from any token of `texts` to the next one.

    After the last it gives EOS. No token may occur twice.
    """
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    pairs = [
        pair
        for text in texts
        for pair in itertools.pairwise([*tokenizer.encode(text), tokenizer.eos_token_id])
    ]
    assert len(dict(pairs)) == len(pairs)
    model = tiny_model(vocab_size=len(tokenizer))
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        embedding[:, : len(pairs)] = head[:, : len(pairs)] = 0
        for axis, (token, following) in enumerate(pairs):
            embedding[token] = 0
            embedding[token, axis] = 1
            head[following, axis] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_idle(stats, config):
    """No request, row or block is left in the engine."""
    assert (stats.num_running, stats.num_waiting) == (0, 0)
    assert stats.num_free_blocks == stats.num_blocks
    assert stats.num_free_rows == config.max_num_seqs


async def collect(stream):
    return [output async for output in stream]


def run(coroutine, runner=asyncio.run):
    return runner(asyncio.wait_for(coroutine, timeout=120))


def drain(engine):
    """Every output of an `LLMEngine`, until no request is left."""
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def supervisor_of(engine):
    return engine._session.transport.owned


def core_of(engine, replica=0):
    return psutil.Process(supervisor_of(engine)._replicas[replica].core.process.pid)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return result


def threads_but_gloos(process):
    """torch 2.11 gives the polling thread no name, and starts it just before a group's workers."""
    threads = [psutil.Process(each.id) for each in sorted(process.threads())]
    names = [*(each.name() for each in threads), ""]
    return [
        each
        for place, each in enumerate(threads)
        if "gloo" not in names[place] and names[place + 1] != "pt_gloo_runloop"
    ]


def assert_at_rest(*processes, thread_ids=()):
    """There comes a tenth of a second in which no thread wakes, but gloo's, which always polls."""

    def activity():
        threads = [psutil.Process(each) for each in thread_ids]
        threads += [each for process in processes for each in threads_but_gloos(process)]
        return {(each.pid, each.status(), each.num_ctx_switches()) for each in threads}

    def is_at_rest():
        with contextlib.suppress(psutil.NoSuchProcess):  # a thread has just ended
            before = activity()
            time.sleep(0.1)
            return activity() == before and all(state != "running" for _, state, _ in before)

    wait_until(is_at_rest, 30)


def freeze(process):
    """The signal takes effect only once one thread has run, and until then the others answer."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, 30)


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python(*args, **options):
    """Run Python to its end, and return the `CompletedProcess`."""
    options = {"capture_output": True, "text": True, "timeout": 120, "cwd": ROOT} | options
    return subprocess.run([sys.executable, *map(str, args)], **options)


@contextlib.contextmanager
def running_python(*args, **options):
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": ROOT} | options
    with subprocess.Popen([sys.executable, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
