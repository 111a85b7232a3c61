"""Hotloop works when installed outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from bench.checkpoint import write_tokenizer
from bench.shape import Shape
from tests.support.checkpoints import save_tiny, tiny_model

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("client", "core", "kernels", "protocol", "worker")
PROMPT, LENGTH = "once upon a time", 8

SCRIPT = f"""
import sys
from hotloop import LLM, SamplingParams

with LLM(sys.argv[1], device="cpu") as llm:
    params = SamplingParams(temperature=0, max_tokens={LENGTH}, ignore_eos=True)
    print(ascii(llm.generate({PROMPT!r}, params)[0].outputs[0].text))
"""


def run(*command, cwd):
    """Without the variables that could lead Python or git back to the checkout."""
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "GIT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree as it stands, so that builds leave nothing in it."""
    folder = tmp_path_factory.mktemp("source") / "hotloop"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=leftovers)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    """`build` makes the sdist first, and the wheel from that."""
    pytest.importorskip("build.env")
    run(sys.executable, "-m", "build", "--no-isolation", source, cwd=source.parent)
    (path,) = source.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def git_url(source):
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def model_and_text(tmp_path_factory):
    """A tiny checkpoint with a tokenizer, and the text that transformers generates from it."""
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(Shape.load(save_tiny(folder)), folder)
    tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), tiny_model()
    ids = tokenizer.encode(PROMPT).ids
    for _ in range(LENGTH):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return folder, tokenizer.decode(ids[-LENGTH:])


def new_environment(folder):
    """An environment with this one's dependencies and no way to the checkout.

    Python does not read the .pth files of a folder that a .pth file adds, so an editable install
    of the checkout stays out of sight.
    """
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    dependencies = [path for path in sys.path if path and Path(path).resolve() != ROOT]
    (site / "dependencies.pth").write_text("\n".join(dependencies))
    return folder / "bin", site


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = [path for folder in FOLDERS for path in (source / folder).rglob("*.py")]
    expected = {f"hotloop/{path.relative_to(source)}" for path in modules}
    expected |= {f"hotloop/{path.name}" for path in (source / "hotloop").glob("*.py")}
    assert packed == expected | {"hotloop/py.typed"}


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git_url", marks=pytest.mark.slow)])
def test_an_installed_copy_generates_text(origin, request, model_and_text, tmp_path):
    model, text = model_and_text
    commands, site = new_environment(tmp_path / "environment")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    install = ["-m", "pip", "install", *offline, "--ignore-installed", "--no-compile"]
    run(commands / "python", *install, request.getfixturevalue(origin), cwd=tmp_path)

    assert text
    assert run(commands / "python", "-c", SCRIPT, model, cwd=tmp_path).strip() == ascii(text)
    # Only an import writes byte code here, and only the engine's process imports the worker.
    for folder in FOLDERS:
        assert list((site / "hotloop" / folder).rglob("*.pyc")), f"{folder} ran from elsewhere"
    assert "generate" in run(commands / "hotloop", "--help", cwd=tmp_path)
