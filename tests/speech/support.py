"""A tiny random Whisper with a window of one second, and transformers' answers for any Whisper."""

import json
from pathlib import Path

import numpy as np
import torch

from hotloop import SamplingParams
from tests.support.checkpoints import randomize

WHISPER_TINY = "openai/whisper-tiny"

END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE = 200, 201, 202, 203, 205, 206
PREVIOUS, UNTIMED, POSITIONS = 208, 210, 50
VOCAB = UNTIMED + POSITIONS + 2
HEADER = [START, ENGLISH, TRANSCRIBE, UNTIMED]
GENERATION = {
    "decoder_start_token_id": START,
    "eos_token_id": END,
    "pad_token_id": END,
    "no_timestamps_token_id": UNTIMED,
    "is_multilingual": True,
    "max_initial_timestamp_index": 5,
    "suppress_tokens": [*range(0, 200, 3), START, *range(TRANSLATE, UNTIMED)],
    "begin_suppress_tokens": [*range(1, 200, 3), END],
}
SMALL = {"skip_tokenizer_init": True, "multiprocess": False, "max_num_seqs": 4, "dtype": "float32"}


def save_whisper(folder, width=64, heads=4):
    """Returns the transformers model."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": heads, "ffn_dim": 96}
    config = WhisperConfig(
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), END),
        decoder_start_token_id=START,
        begin_suppress_tokens=None,
        vocab_size=VOCAB,
        d_model=width,
        max_source_positions=POSITIONS,
        max_target_positions=96,
    )
    model = randomize(WhisperForConditionalGeneration(config), width)
    model.save_pretrained(folder)
    Path(folder, "generation_config.json").write_text(json.dumps(GENERATION))
    return model


def sound(seed):
    """A chord of its own for each seed."""
    rng = np.random.default_rng(seed)
    phases = np.arange(rng.integers(8000, 16_000))[:, None] * rng.uniform(0, 3, 5)
    return (0.1 * np.sin(phases).sum(1)).astype(np.float32)


def heard(ids, audio):
    return {"prompt_token_ids": ids, "multi_modal_data": {"audio": audio}}


def greedy(count, **more):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **more)


def run(llm, cases, count, **more):
    """cases: each one's prompt, and the seed of its sound."""
    prompts = [heard(ids, sound(seed)) for ids, seed in cases]
    return llm.generate(prompts, greedy(count, **more), use_tqdm=False)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def their_rules(prompt):
    from transformers import GenerationConfig, LogitsProcessorList
    from transformers.generation import logits_process as theirs

    rules = [
        theirs.SuppressTokensAtBeginLogitsProcessor(
            GENERATION["begin_suppress_tokens"], len(prompt)
        ),
        theirs.SuppressTokensLogitsProcessor(GENERATION["suppress_tokens"]),
    ]
    if UNTIMED not in prompt:
        settings = GenerationConfig(**GENERATION)
        rules.append(theirs.WhisperTimeStampLogitsProcessor(settings, len(prompt)))
    return LogitsProcessorList(rules)


@torch.no_grad()
def assert_as_transformers(model, cases, results):
    """Each token is the one that transformers would choose, and has its logprob if it has any."""
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor(chunk_length=1)
    for (prompt, seed), result in zip(cases, results, strict=True):
        features = extract(sound(seed), sampling_rate=16_000, return_tensors="pt").input_features
        output, rules = result.outputs[0], their_rules(prompt)
        ids = torch.tensor([prompt + output.token_ids])
        logits = model(features, decoder_input_ids=ids).logits
        for index, token in enumerate(output.token_ids):
            scores = logits[:, (at := len(prompt) + index) - 1]
            assert rules(ids[:, :at], scores).argmax() == token, (prompt, seed, index)
            if output.logprobs:
                error = output.logprobs[index][token].logprob - scores.log_softmax(1)[0, token]
                assert abs(error) < 1e-3
