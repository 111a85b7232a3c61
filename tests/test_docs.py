"""The manual holds together: its links resolve, and it names every argument, flag and route."""

import dataclasses
import re
from pathlib import Path

import pytest

from hotloop import EngineArgs
from hotloop.client.cli.serve import FLAGS
from hotloop.client.server.web.routes import ADMIN_ROUTES, ROUTES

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
