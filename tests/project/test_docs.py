import doctest
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
from optional_packages import torch
from public_surface import RESULTS

import abstract_api as ab
from abstract_api._core import op_record
from abstract_conformance._samples.sample import GENERATORS

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda p: p.relative_to(ROOT).as_posix())


@pytest.fixture
def _ops_forgotten():
    """A page may define a plugin's op and its samples, which other tests must not find."""
    yield
    for table in op_record._registry, GENERATORS:
        for name in [name for name in table if name.startswith("acme.")]:
            del table[name]


@each_page
@pytest.mark.usefixtures("_ops_forgotten")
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


@each_page
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.fixture(scope="module")
def source_paths():
    """Each path in the source folders, and each tail of one, as a page may abbreviate it."""
    folders = "abstract_api backends benchmarks conformance docs examples gpu_check tests .ci"
    paths = [p for folder in folders.split() for p in (ROOT / folder).rglob("*")]
    parts = [p.relative_to(ROOT).parts for p in paths if "__pycache__" not in p.parts]
    return {"/".join(p[i:j]) for p in parts for i in range(len(p)) for j in (-1, None)}


@each_page
def test_the_source_paths_in_a_page_exist(page, source_paths):
    words = re.findall(r"`([\w.][\w./-]*)(?:::\w+)?`", page.read_text(encoding="utf-8"))
    paths = [word for word in words if word.endswith(".py") or re.match(r"\.?\w{2,}/", word)]
    hub_models = "distilbert/", "HuggingFaceTB/", "microsoft/", "openai-community/", "timm/"
    paths = [path.rstrip("/") for path in paths if not path.startswith(hub_models)]
    assert [path for path in paths if path not in source_paths] == []


def test_the_pages_that_the_source_names_exist():
    files = [p for f in ("abstract_api", "backends", "gpu_check") for p in (ROOT / f).rglob("*.*")]
    texts = [p.read_text(encoding="utf-8") for p in files if p.suffix in (".py", ".md")]
    named = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_reference_shows_the_classes_that_only_functions_give():
    pages = "".join(p.read_text(encoding="utf-8") for p in ROOT.glob("docs/reference/api/*.md"))
    assert [path for path in RESULTS.values() if f"::: {path}\n" not in pages] == []


def test_the_table_of_primitives_is_current():
    written = (ROOT / "docs/reference/primitives.md").read_text(encoding="utf-8")
    script = runpy.run_path(str(ROOT / "docs/generators/primitives.py"))
    assert written == script["page"](), "run `make docs`"


def switching_table(heading):
    """The rows of a table in "Coming from NumPy, torch or JAX", as dicts by column."""
    text = (ROOT / "docs/guide/switching.md").read_text(encoding="utf-8")
    lines = text.split(f"\n## {heading}\n")[1].split("\n## ")[0].splitlines()
    header, _, *rows = [re.split(r" *`?\| ?`?| *` \| ?`?", n)[1:-1] for n in lines if n[:1] == "|"]
    assert rows
    return [dict(zip(header, row, strict=True)) for row in rows]


def scope_of(library):
    if library == "JAX":
        jax = pytest.importorskip("jax")  # `make test-newest` has it.
        xp, names = jax.numpy, {"jax": jax, "jnp": jax.numpy, "key": jax.random.key(0)}
    else:
        xp, names = {"NumPy": np, "torch": torch, "Here": ab}[library], {"key": ab.random.key(0)}
    x = xp.asarray([[1.0, 5.0], [3.0, 2.0]], dtype=xp.float32)
    return {"np": np, "torch": torch, "ab": ab, "xp": xp, "x": x, "f": sum_of_squares, **names}


def sum_of_squares(x):
    return (x * x).sum()


@pytest.mark.parametrize("library", ["NumPy", "torch", "JAX"])
def test_each_spelling_gives_what_ours_does(library):
    for row in switching_table("How to say it"):
        if not row[library] or row["To"] == "Compile":  # torch.compile takes too long.
            continue
        ours, theirs = eval(row["Here"], scope_of("Here")), eval(row[library], scope_of(library))
        if row["To"] == "Make a layer":
            assert ours.weight.shape == theirs.weight.shape
        elif row["To"] == "Draw at random":
            assert ours.shape == theirs.shape
        else:
            assert ours.tolist() == theirs.tolist(), row["To"]


@pytest.mark.parametrize("library", ["NumPy", "torch", "JAX", "Here"])
def test_each_library_behaves_as_the_table_says(library):
    scope = scope_of(library)
    for row in switching_table("What behaves differently"):
        *statements, expression = row["Code"].split("; ")
        try:
            with warnings.catch_warnings(action="ignore"):
                exec("\n".join(statements), scope)
                result = eval(expression, scope)
        except (IndexError, RuntimeError, TypeError, ValueError):
            found = "raises"
        else:
            is_dtype = expression.endswith(".dtype")
            found = str(result if is_dtype else np.round(result.tolist(), 2).tolist())
        assert found.removeprefix("torch.") == row[library], row["Code"]
