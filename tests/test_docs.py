import doctest
import re
from pathlib import Path

import pytest

from abstract_api.backend import OPS, Tier

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_examples_run(page):
    text = page.read_text(encoding="utf-8")
    scope = {"__name__": "docs"}
    for language, code in re.findall(r"^```(python|pycon)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(code, scope)
        else:
            test = doctest.DocTestParser().get_doctest(code, scope, page.name, str(page), 0)
            assert (
                not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
                .run(test, clear_globs=False)
                .failed
            )
            scope = test.globs
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / link).exists()


def test_the_architecture_page_lists_the_primitives():
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("## Primitives")[1]
    rows = [line for line in section.split("\n## ")[0].splitlines() if line.startswith("|")]
    listed = set(re.findall(r"`(\w+)`", "".join(rows)))
    assert listed == {op.name for op in OPS.values() if op.tier is Tier.PRIMITIVE}
