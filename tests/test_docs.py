"""The manual holds: its links resolve, its reference is whole, and its model family runs."""

import dataclasses
import re
from pathlib import Path

import pytest
from transformers import ArceeConfig, ArceeForCausalLM

from hotloop import EngineArgs
from hotloop.client.cli.serve import FLAGS
from hotloop.client.server.web.routes import ADMIN_ROUTES, ROUTES
from hotloop.worker.models import FAMILIES
from tests.engine.support import assert_runs_like
from tests.support.checkpoints import VOCAB, randomize

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {path for path, _ in links(readme)} == set()


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        (["library.md"], [field.name for field in dataclasses.fields(EngineArgs)]),
        (["server.md"], ["--" + name.replace("_", "-") for name in FLAGS]),
        (["server.md", "pooling.md"], [route.path for route in (*ROUTES, *ADMIN_ROUTES)]),
    ],
    ids=["engine arguments", "server flags", "routes"],
)
def test_the_reference_names_everything(pages, names):
    code = [span for page in pages for span in re.findall(r"`([^`]*)`", prose(DOCS / page))]
    assert set(names) - set(" ".join(code).split()) == set()


def test_the_family_that_the_manual_adds_equals_transformers(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "models.md").read_text(), flags=re.DOTALL)
    (code,) = [block for block in blocks if "class Arcee" in block]
    names = {}
    exec(code, names)
    monkeypatch.setitem(FAMILIES, "arcee", names["Arcee"])
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = ArceeConfig(
        vocab_size=VOCAB, num_hidden_layers=2, bos_token_id=1, eos_token_id=2, **sizes
    )
    reference = randomize(ArceeForCausalLM(config), config.hidden_size)
    reference.save_pretrained(tmp_path)
    assert_runs_like(reference, str(tmp_path), model_impl="hotloop")
