"""A checkpoint with one file changed starts and answers, or is refused with a clear error."""

from pathlib import Path
from unittest import mock

import pytest

from hotloop import ConfigError, InvalidRequestError, LoRARequest, RequestFailedError
from hotloop.worker.lora import store
from tests.engine.support import start
from tests.fuzz.mutator import BEYOND_MESSAGEPACK, Mutator, differ
from tests.fuzz.subjects import SUBJECTS, TWO, Subject, adapter, keys_of

CLEAR = ConfigError, InvalidRequestError, RequestFailedError
QUICK = ("llama-yarn-mscale", "byte-level", "exported-pooler", "qwen2_5_vl", "drafter-eagle")
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
PATTERNS = [".*q_proj", "(.*)*(.*)*!", "a{99999999999}", "(a{9999}){9999}", "(" * 5000, "(?i)a"]
PATTERNS += [{each: 2} for each in PATTERNS]


def changed_files(subject, file, mutator, swept, drawn):
    """Each as what to report of it, and its bytes."""
    valid = subject.read(file)
    for changes in mutator.sweep(valid, swept):
        yield changes, subject.encode(file, differ(valid, changes))
    for _ in range(drawn):
        content, changes = mutator.mutate(valid, keys_of(valid))
        data = subject.encode(file, content)
        if mutator.rng.random() < 0.1:
            data = mutator.damage(data, within=2000)
            changes = data[:2000]
        yield changes, data


def test_a_changed_adapter_is_used_or_refused(campaign, tiny_llama, tmp_path):
    subject = Subject(Path(adapter(tmp_path / "adapter")), ADAPTER_FILES)
    mutator = Mutator(campaign.seed, odd=[*BEYOND_MESSAGEPACK, *PATTERNS])
    described = mock.patch.object(store.ErrorInfo, "of", wraps=store.ErrorInfo.of)

    def use():
        llm.remove_lora(1)
        try:
            request = LoRARequest("a", 1, subject.folder)
            return llm.generate([5], TWO, lora_request=request, use_tqdm=False)[0].outputs
        finally:  # whatever the reading raised, the request gets only its text
            for call in errors.call_args_list:
                if not isinstance(call.args[0], CLEAR):
                    errors.reset_mock()
                    raise call.args[0]
            errors.reset_mock()

    with (
        start(tiny_llama, enable_lora=True, enable_prefix_caching=False) as llm,
        described as errors,
    ):
        expected = use()
        for file in subject.files:
            for shown, data in changed_files(
                subject, file, mutator, *campaign.size((15, 15), (700, 700))
            ):
                with subject.holding(file, data), campaign.trying((file, shown), *CLEAR):
                    use()
        assert use() == expected
    campaign.check()


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in SUBJECTS]
)
def test_a_changed_file_is_used_or_refused(name, campaign, tmp_path):
    subject = SUBJECTS[name](tmp_path)
    subject.run()
    mutator = Mutator(campaign.seed, odd=BEYOND_MESSAGEPACK)
    for file in subject.files:
        for shown, data in changed_files(subject, file, mutator, *campaign.size((6, 3), (700, 40))):
            with subject.holding(file, data), campaign.trying((file, shown), *CLEAR):
                subject.run()
    campaign.check()
