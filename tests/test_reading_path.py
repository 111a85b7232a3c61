"""The architecture page's reading path names real files, and says how long they are."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def test_each_part_of_the_path_is_about_as_long_as_it_says():
    page = (ROOT / "docs" / "architecture.md").read_text()
    parts = re.findall(r"^\| `(\S+/)` \| (.+?) \| ([\d,]+) \|", page, flags=re.MULTILINE)
    assert len(parts) > 5
    for folder, names, claimed in parts:
        files = [ROOT / folder / name for name in re.findall(r"`(.+?)`", names)]
        lines = sum(len(file.read_text().splitlines()) for file in files)
        assert lines == pytest.approx(int(claimed.replace(",", "")), rel=0.2), names
