"""Reading rows and resuming, with no engine."""

import codecs
import contextlib
import gzip
import os
import subprocess
import tracemalloc

import pytest

from hotloop.client.batch import outcomes
from hotloop.client.batch.files import BatchFiles
from hotloop.client.batch.rows import MAX_ROW_BYTES, read_rows
from hotloop.protocol.errors import ConfigError
from tests.batch.support import read, row, write

ROWS = [row("a", prompt="Zürich 🦩 \u2028 \x85 \u0a0d"), row("b"), "{broken", row("c")]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", ROWS)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def rows_in(path, data):
    path.write_bytes(data)
    with path.open("rb") as file:
        return list(read_rows(file))


def run(source, output, model="m", **options):
    """Give each pending row an outcome, and return their line numbers."""
    with contextlib.ExitStack() as stack:
        files = BatchFiles(stack, str(source), str(output), [model], **options)
        files.begin()
        pending = list(files.pending())
        for each in pending:
            reply = outcomes.answered(each, {"model": model})
            files.write(outcomes.broken(each, *each.problem) if each.problem else reply)
        assert files.total in (None, files.done)
        return [each.line for each in pending]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_blank_lines_give_the_rows_of_a_clean_file(source, encoding, bom, newline):
    clean = rows_in(source, source.read_bytes())
    text = bom + newline.join(["", ROWS[0], " \t", ROWS[1], ROWS[2], bom + ROWS[3]])
    rows = rows_in(source, text.encode(encoding))
    assert [each.line for each in rows] == [2, 4, 5, 6]
    for each, expected in zip(rows, clean, strict=True):
        assert vars(each) == vars(expected) | {"line": each.line}


@pytest.mark.parametrize(
    ("line", "code", "custom_id"),
    [
        (b'{"custom_id": "x", ', "invalid_json_line", None),
        (b'{"custom_id": "x", "body": ' + b"[" * 10**6, "invalid_json_line", None),
        (b'{"custom_id": "\\ud800"}', "invalid_json_line", None),
        (row("x", prompt="é").encode("latin-1"), "invalid_encoding", None),
        (b"[1]", "invalid_row", None),
        (row(7).encode(), "invalid_row", None),
        (b'{"custom_id": "x", "url": "/v1/completions"}', "invalid_row", "x"),
        (row("x").replace("POST", "GET").encode(), "invalid_row", "x"),
        (row("x", "http://127.0.0.1:1/v1/completions").encode(), "invalid_url", "x"),
        (row("a").encode(), "duplicate_custom_id", None),
        (row("x", prompt="a" * (MAX_ROW_BYTES + 2**21)).encode(), "row_too_large", "x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_spoils_only_itself(source, line, code, custom_id):
    first, bad, last = rows_in(source, b"\n".join([row("a").encode(), line, row("b").encode()]))
    assert (bad.line, bad.problem[0], bad.custom_id) == (2, code, custom_id)
    assert (first.problem, last.problem, last.line) == (None, None, 3)


def test_damaged_utf16_spoils_only_its_rows(source):
    text = "\n".join([row("\ud800"), row("a"), row("b")])
    rows = rows_in(source, codecs.BOM_UTF16_LE + text.encode("utf-16-le", "surrogatepass")[:-1])
    codes = [each.problem and each.problem[0] for each in rows]
    assert codes == ["invalid_encoding", None, "invalid_encoding"]


def test_memory_does_not_grow_with_the_rows(source, output):
    write(source, (row(f"{n:0200}") for n in range(5000)))
    run(source, output)
    tracemalloc.start()
    try:
        assert run(source, output) == []
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()


def test_a_kill_at_any_byte_resumes_with_each_row_once(source, output):
    run(source, output)
    whole, ids = output.read_bytes(), [outcome["id"] for outcome in read(output)]
    for cut in [*range(40), *range(40, len(whole), 7), len(whole) - 1, len(whole)]:
        output.write_bytes(whole[:cut])
        kept = whole[: whole.rfind(b"\n", 0, cut + 1) + 1]
        assert run(source, output) == [1, 2, 3, 4][kept.count(b"\n") :]
        assert output.read_bytes().startswith(kept)
        assert [outcome["id"] for outcome in read(output)] == ids
    assert {path.name for path in output.parent.iterdir()} == {source.name, output.name}


def test_rows_may_be_mended_added_and_reordered_between_runs(source, output):
    run(source, output)
    output.chmod(0o640)
    (link := output.with_name("link")).symlink_to(output)
    write(source, [row("c"), row("new"), row("mended"), *ROWS[:2]])
    assert run(source, link) == [2, 3]
    assert [outcome["custom_id"] for outcome in read(output)] == ["a", "b", "c", "new", "mended"]
    assert (link.is_symlink(), output.stat().st_mode & 0o777) == (True, 0o640)


def test_flags_redo_the_failed_rows_or_all(source, output):
    run(source, output)
    assert run(source, output) == []
    assert run(source, output, retry_failed=True) == [3]
    assert run(source, output, model="other", overwrite=True) == [1, 2, 3, 4]
    assert len(read(output)) == 4


def test_a_pipe_can_be_resumed(source, output):
    run(write(source, ROWS[:2]), output)
    with subprocess.Popen(["cat", write(source, ROWS)], stdout=subprocess.PIPE) as cat:
        assert run(f"/dev/fd/{cat.stdout.fileno()}", output) == [3, 4]


def test_the_outcomes_of_other_work_are_neither_trusted_nor_lost(source, output):
    run(source, output)
    before = output.read_bytes()
    with pytest.raises(ConfigError, match="another model, 'm'"):
        run(source, output, model="other")
    with pytest.raises(ConfigError, match="'b', whose row has changed"):
        run(write(source, [ROWS[0], row("b", prompt="new"), *ROWS[2:]]), output)
    assert output.read_bytes() == before


def test_a_models_folder_may_be_spelled_another_way(source, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    run(write(source, ROWS[:2]), output)
    assert run(write(source, ROWS), output, model="./m/") == [3, 4]


@pytest.mark.parametrize("text", ["my notes", '{"a": 1}', '{"a": 1}\n', ROWS[1] + "\n", "\nnotes"])
def test_an_output_that_is_some_other_file_is_left_alone(source, output, text):
    output.write_text(text)
    with pytest.raises(ConfigError, match=rf"line {1 + text[0].isspace()} of .* --overwrite"):
        run(source, output)
    assert output.read_text() == text


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_is_refused_as_the_output(source, output, link):
    before = source.read_bytes()
    if link is not None:
        link(source, output)
    with pytest.raises(ConfigError, match="is the input file"):
        run(source, output if link else source, overwrite=True)
    assert source.read_bytes() == before


def test_two_runs_cannot_share_an_output(source, output):
    output.write_text('{"id')
    with contextlib.ExitStack() as stack:
        BatchFiles(stack, str(source), str(output), ["m"]).begin()
        with pytest.raises(ConfigError, match="another run"):
            run(source, output)


def test_files_that_cannot_be_used_are_named(source, output, tmp_path):
    (packed := tmp_path / "in.gz").write_bytes(gzip.compress(source.read_bytes()))
    for paths, says in [
        (("http://127.0.0.1:1/in", output), "input must be a local file"),
        ((source, "http://127.0.0.1:1/out"), "output must be a local file"),
        ((tmp_path / "missing", output), "cannot open the input"),
        ((source, tmp_path), "cannot open the output"),
        ((packed, output), "compressed"),
    ]:
        with pytest.raises(ConfigError, match=says):
            run(*paths)
