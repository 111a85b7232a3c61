"""Saved results become the right table and chart."""

from xml.etree import ElementTree

import pytest

from bench import chart, results
from bench.__main__ import main
from bench.report import markdown
from bench.results import Figure, Record


def record(engine, workload, samples=None, unit="ms/token", limit=None, **fields):
    defaults = {"run": "1", "shape": "shape", "label": "", "settings": {}}
    return Record(
        engine=engine,
        workload=workload,
        figure=samples and Figure("", unit, samples, limit),
        device={"name": "GPU"},
        versions={engine: "1.2"},
        **defaults | fields,
    )


def cells(text):
    """Each table row's cells after the first, by that first cell."""
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows}


OURS = [
    record("hotloop", "latency", [5.0, 9.0, 4.0], limit=4.0),
    record("hotloop", "prefill", [30_000], "input tokens/s", 60_000),
]
THEIRS = [
    record("vllm", "latency", [8.0], limit=4.0, run="2"),
    record("vllm", "prefill", [40_000], "input tokens/s", 60_000, run="2"),
]


@pytest.fixture
def files(tmp_path):
    for one in OURS + THEIRS:
        results.append(tmp_path / f"{one.engine}.jsonl", one)
    return [str(path) for path in tmp_path.glob("*.jsonl")]


def test_engines_measured_apart_are_compared_in_the_direction_of_speed(files, capsys):
    assert main(["report", *files]) == 0
    text = capsys.readouterr().out
    table = cells(text)
    assert table["latency"][1:] == ["5.00 (4.00 to 9.00)", "8.00", "1.60x", "4.00", "80%", "50%"]
    assert table["prefill"][1:] == ["30,000", "40,000", "0.75x", "60,000", "50%", "67%"]
    assert "vllm 1.2" in text


def test_the_latest_run_counts_unless_runs_are_pooled():
    runs = [("2", 3.0), ("2", 5.0), ("1", 9.0)]
    records = [record("hotloop", "latency", [value], run=run) for run, value in runs]
    assert cells(markdown(records))["latency"][1] == "4.00 (3.00 to 5.00)"
    assert cells(markdown(records, pool=True))["latency"][1] == "5.00 (3.00 to 9.00)"


def test_a_failure_shows_until_a_later_run_succeeds():
    failed = [*OURS, record("hotloop", "latency", error="out of memory", run="2")]
    assert cells(markdown(failed))["latency"][1] == "failed"
    assert cells(markdown(failed))["prefill"][1] == "30,000"
    assert "out of memory" in markdown(failed)
    assert "failed" not in markdown([*failed, record("hotloop", "latency", [1.0], run="3")])


def test_a_variant_meets_the_plain_peer_but_another_quantization_does_not():
    variant = record("hotloop", "latency", [16.0], label="eager")
    fp8 = record("hotloop", "latency", [2.0], settings={"quantization": "fp8"})
    _, plain, eager, quantized = markdown([*THEIRS, variant, fp8]).split("### ")
    sections = {section.split(" on ")[0]: section for section in (plain, eager, quantized)}
    assert "0.50x" in sections["shape, eager"]
    assert "vLLM" not in sections["shape, fp8"]
    assert "Hotloop" not in sections["shape"]


@pytest.mark.parametrize("line", ['{"format": 99}', '{"workload": "latency"}', "text"])
def test_a_file_of_another_format_is_refused(line, tmp_path):
    (path := tmp_path / "other.jsonl").write_text(line)
    with pytest.raises(ValueError, match=r"other\.jsonl, line 1"):
        results.read([path])


def test_the_chart_shows_losses_as_well_as_wins(files, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["chart", *files, "--out", str(tmp_path / "speed.svg")]) == 0
    svg = (tmp_path / "speed.svg").read_text()
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    for part in ("1.60x", "0.75x", "vLLM 1.2", chart.WIN, chart.LOSS):
        assert part in svg
