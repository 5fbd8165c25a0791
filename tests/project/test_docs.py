import doctest
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda p: p.relative_to(ROOT).as_posix(),
)
def test_the_examples_run(page):
    text = page.read_text(encoding="utf-8")
    scope, failures = {"__name__": "docs"}, []
    for language, code in re.findall(r"^```(python|pycon)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(code, scope)
        else:
            test = doctest.DocTestParser().get_doctest(code, scope, page.name, str(page), 0)
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            runner.run(test, out=failures.append, clear_globs=False)
            scope = test.globs
    assert not failures, "".join(failures)
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / link).exists()


def test_the_table_of_primitives_is_current():
    written = (ROOT / "docs/reference/primitives.md").read_text(encoding="utf-8")
    script = runpy.run_path(str(ROOT / "docs/generators/primitives.py"))
    assert written == script["page"](), "run `make docs`"
