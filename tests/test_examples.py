"""Every example runs as a user would run it, on the real models, and prints what it should."""

import re

import pytest

from tests.client.support import ROOT, python

PRINTS = {
    "batch": r"is' -> ' Paris",
    "chat": r"Rome",
    "disk_connector": r"first engine found 0 .*second engine found [1-9]",
    "embed": r"\A[^\n]*Paris",
    "extend": r"is not London, but.*is Paris",
    "images": r"\b[Rr]ed\b.*\[[1-9]\d* prompt tokens were cached",
    "logprobs": r"1\. ' Paris'",
    "lora": r"base: [^\n]*Paris.*secretive: [^\n]*well-kept secret",
    "policy_gradient": r"version  1  reward",
    "speculation": r"their tickets.*num_accepted_tokens [1-9]",
    "stream": r"tokens in, [1-9]",
    "structured_output": r'"age": 31.*\nParis\n.*\n\d{4}\n',
    "transcribe": r"in 'en'.*Good morning",
}
ARGUMENTS = {
    "policy_gradient": ["--steps", 2],
    "transcribe": [ROOT / "tests" / "speech" / "morning.ogg"],
}
NEEDS = {"images": "PIL", "lora": "peft", "transcribe": "av"}
QUICK = ("stream",)


def test_no_example_is_left_out():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == PRINTS.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PRINTS]
)
def test_the_example_runs(name, tmp_path):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    script = ROOT / "examples" / f"{name}.py"
    result = python(script, *ARGUMENTS.get(name, ()), cwd=tmp_path, timeout=280)
    assert result.returncode == 0, result.stderr
    assert re.search(PRINTS[name], result.stdout, re.DOTALL), result.stdout
