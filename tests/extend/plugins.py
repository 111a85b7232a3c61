"""What a user might write: a worker extension, logits processors and an IO processor."""

import sys
import time

import torch

from hotloop import SamplingParams
from hotloop.client.io_processors import IOProcessor
from hotloop.worker.processors import LogitsProcessor


class Tools:
    limit = 3

    def __init__(self):
        self._width = self.get_model().shape.hidden_size

    def width(self):
        return self._width

    def echo(self, *args, **kwargs):
        return args, kwargs

    def load(self, name, weight):
        self.model_runner.model.load_weights(weights=[(name, weight)])

    def nap(self, seconds):
        time.sleep(seconds)

    def fail(self, how):
        if how == "exit":
            sys.exit("leaving")
        raise KeyError("missing") if how == "key" else ValueError("bad \ud800 text")

    def _private(self):
        return "reached"


class Clashing:
    def get_model(self):
        return None


class Force(LogitsProcessor):
    arguments = ("force",)

    def prepare(self, extra_args):
        if not 0 <= extra_args["force"] < self.config.model.vocab_size:
            raise ValueError(f"no token {extra_args['force']}")
        return extra_args["force"]

    def apply(self, logits, draws):
        for row, token in zip(logits, draws.options, strict=True):
            row[token] = torch.inf


class NoRepeatPair(LogitsProcessor):
    """As `no_repeat_ngram_size=2` in transformers."""

    arguments = ("no_repeat",)

    def apply(self, logits, draws):
        first, second = draws.tokens[:, :-1], draws.tokens[:, 1:]
        seen = (first == draws.last(1)) & (second >= 0)
        counts = torch.zeros_like(logits).scatter_add_(1, second.clamp(min=0), seen.float())
        return logits.masked_fill(counts > 0, -torch.inf)


class Breaks(LogitsProcessor):
    """Spoils all its logits and raises, once a request has generated `break_after` tokens."""

    arguments = ("break_after", "misshape")

    def apply(self, logits, draws):
        for options, generated in zip(draws.options, draws.generated.tolist(), strict=True):
            if "misshape" in options:
                return logits[0]
            if generated >= options["break_after"]:
                logits.zero_()
                raise RuntimeError(f"broke after {generated}")
        return None


class Keyless(LogitsProcessor):
    pass


class Table(IOProcessor):
    """A dict of texts in, a dict of their continuations out."""

    def parse_data(self, data):
        if not isinstance(data, dict):
            raise TypeError("a table is a dict")
        return data

    def merge_sampling_params(self, params=None):
        return params or SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)

    def pre_process(self, prompt, request_id):
        return [self.tokenizer.encode(f"{key}={text}") for key, text in prompt.items()]

    def post_process(self, model_output, request_id):
        keys = [self.tokenizer.decode(o.prompt_token_ids).split("=")[0] for o in model_output]
        return {key: o.outputs[0].token_ids for key, o in zip(keys, model_output, strict=True)}


def install(folder, entry_points):
    """Make `folder` hold a distribution with these entry points, as pip would leave it."""
    info = folder / "user_plugins-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: user-plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)
    return folder


class Script(LogitsProcessor):
    """Raises past the end of its script, where only a draft can take it."""

    arguments = ("script",)

    def apply(self, logits, draws):
        for row, options, place in zip(logits, draws.options, draws.generated, strict=True):
            row[options["script"][place]] += 1000
