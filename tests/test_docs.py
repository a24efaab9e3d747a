"""Every ``python`` block of the docs runs, and prints the ``text`` block that follows it, if one does."""

import pathlib
import re
import subprocess

import pytest

import warm

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)


def snippets():
    for page in PAGES:
        for number, match in enumerate(SNIPPET.finditer(page.read_text(encoding="utf-8")), 1):
            yield pytest.param(*match.groups(), id=f"{page.stem}-{number}")


@pytest.mark.parametrize(("code", "output"), list(snippets()))
def test_a_snippet_does_what_its_page_says(code, output, tmp_path):
    (tmp_path / "snippet.py").write_text(code, encoding="utf-8")
    command = [*warm.python(), "snippet.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    if output is not None:
        assert done.stdout.strip() == output.strip()


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings_of_the_project(page):
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose)
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
