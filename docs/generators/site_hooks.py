"""MkDocs hooks: they show the repository's files in the site, and keep the reference complete."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
COPIES = DOCS / "repository"
"""Where the files from outside docs/ appear. It exists only in the built site."""
PINNED = ROOT / "tests/project/public_names.txt"
PUBLIC = re.findall(r"^abstract_[\w.]+", PINNED.read_text("utf-8"), re.M)

_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
_NAMES = re.compile(r"^<!-- names of (\S+)(?: from (.+))? -->$", re.M)
log = logging.getLogger("mkdocs.hooks")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file outside docs/ that a page links to."""
    pending = [DOCS / file.src_uri for file in files.documentation_pages()]
    while pending:
        page = pending.pop()
        for link in _LINK.findall(page.read_text("utf-8")):
            target = (page.parent / link).resolve()
            uri = _in_site(target).relative_to(DOCS).as_posix()
            if target.is_file() and uri not in files.src_uris and not target.is_relative_to(DOCS):
                text, inclusion = _as_page(target), InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, uri, content=text, inclusion=inclusion))
                pending += [target] if target.suffix == ".md" else []
    return files


def _in_site(path: Path) -> Path:
    if path.is_relative_to(DOCS):
        return path
    # MkDocs leaves out what starts with a dot.
    copy = COPIES.joinpath(*(part.lstrip(".") for part in path.relative_to(ROOT).parts))
    return copy if copy.suffix == ".md" else copy.with_name(f"{copy.name}.md")


def _as_page(path: Path) -> str:
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return _relinked(text, path)
    language = "python" if path.suffix == ".py" else "text"
    head = f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT).as_posix()}`"
    return f"{head}\n\n````{language}\n{text}````\n"


def _relinked(text: str, page: Path) -> str:
    def moved(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if not target.is_file():
            return link[0]
        return Path(os.path.relpath(_in_site(target), _in_site(page).parent)).as_posix()

    return _LINK.sub(moved, text)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point links at the added pages, and expand each `<!-- names of ... -->`."""
    if page.file.generated_by:
        return markdown
    return _NAMES.sub(_directives, _relinked(markdown, DOCS / page.file.src_uri))


def _directives(request: re.Match[str]) -> str:
    """An entry for each public name of a module, or for those defined in the given packages."""
    module = importlib.import_module(request[1])
    packages = tuple(f"abstract_api.{name}" for name in (request[2] or "").split())
    headings = re.findall(r"^#+(?= )", request.string[: request.start()], re.M)
    entries = [] if packages else [f"{inspect.getdoc(module)}\n"]
    for name in sorted(module.__all__, key=str.casefold):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        is_wanted = not packages or _sources()[path].canonical_path.startswith(packages)
        if is_wanted and not inspect.ismodule(value):
            members = [n.removeprefix(f"{path}.") for n in PUBLIC if n.startswith(f"{path}.")]
            options = {
                "heading_level": len(headings[-1]) + 1,
                "members": members or False,
                "inherited_members": members,
            }
            entries.append(f"::: {path}\n    options: {options}\n")
    return "\n".join(entries)


@functools.cache
def _sources() -> griffe.ModulesCollection:
    """The library as its source reads. `__module__` would give a public module, for pickles."""
    return griffe.load("abstract_api", search_paths=[ROOT]).modules_collection


def on_post_build(config: MkDocsConfig) -> None:
    """Warn of each public name that has no entry, which fails a strict build."""
    pages = Path(config.site_dir).glob("reference/api/*/index.html")
    anchors = {id for page in pages for id in re.findall(r' id="(.+?)"', page.read_text("utf-8"))}
    for name in PUBLIC:
        if name not in anchors:
            log.warning("%s is public, and has no entry in docs/reference/api", name)
