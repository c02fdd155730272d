"""Every Python example in the manual runs, and prints what the page says it does."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "tutorial.md" and "```python" in page.read_text(encoding="utf-8")
]


def run_examples(page):
    """Run a page's examples in order, in one namespace. Tracebacks give the page's own lines."""
    text = page.read_text(encoding="utf-8")
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an example is indented or never closed"
    namespace = {"__name__": "__main__"}
    for example in examples:
        source, line = example[1], text.count("\n", 0, example.start(1))
        if ">>>" in source:
            test = doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), line)
            test.globs = namespace
            result = doctest.DocTestRunner(verbose=False).run(test, clear_globs=False)
            assert not result.failed, f"{page.name}:{line} prints something else"
        else:
            exec(compile("\n" * line + source, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_a_wrong_example_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n```python\n>>> x\n2\n```\n", encoding="utf-8")
    with pytest.raises(AssertionError, match=r"page\.md:5 prints"):
        run_examples(page)
