"""`hotloop run-batch` with adapters as model names."""

import pytest
import torch

from hotloop.client.cli import main
from tests.batch.support import read, row, write
from tests.lora.support import Shelf


def test_rows_name_their_adapters_and_a_run_with_them_resumes(tiny_llama, tmp_path, capsys):
    adapter = (shelf := Shelf(tiny_llama, tmp_path)).save()
    body = {"prompt": [5, 6], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    rows = [row(name, model=name, **body) for name in ("base", "tuned", "absent")]
    source, output = write(tmp_path / "in", rows), tmp_path / "out"
    command = ["run-batch", "-i", source, "-o", output, tiny_llama, "--served-model-name", "base"]
    command += ["--device", "cpu", "--skip-tokenizer-init", "--no-multiprocess", "--enable-lora"]
    command = [*map(str, command), "--lora-modules"]
    assert main([*command, f"tuned={adapter.path}"]) == 0
    responses = {outcome["custom_id"]: outcome["response"] for outcome in read(output)}
    assert responses["absent"]["status_code"] == 404
    for name, model in [("base", shelf.references[None]), ("tuned", shelf.references[adapter])]:
        expected = model(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(-1).max().item()
        (logprob,) = responses[name]["body"]["choices"][0]["logprobs"]["token_logprobs"]
        assert logprob == pytest.approx(expected, abs=1e-4)

    written = output.read_bytes()
    assert main([*command, f"tuned={adapter.path}"]) == 0
    assert main([*command, f"tuned={tmp_path}", "--overwrite"]) == 1
    assert "--lora-modules tuned" in capsys.readouterr().err
    assert output.read_bytes() == written
