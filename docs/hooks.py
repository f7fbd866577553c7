"""MkDocs hooks that add the pages which are not in docs/: the API reference and the root's."""

from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    """List the modules that have an `__all__`, from their source and without importing them."""
    if module.exports:
        yield module
    for name, member in sorted(module.members.items()):
        if not (name.startswith("_") or member.is_alias) and member.is_module:
            yield from public_modules(member)


def shown_members(cls: griffe.Class, public: set[str]) -> Iterator[str]:
    """List a class's methods and fields, and the documented ones of bases that have no entry."""
    for name, member in (cls.members | cls.all_members).items():
        if name in cls.members:
            # The class's docstring describes those attributes that `__init__` sets for users.
            is_assigned = member.labels == {"instance-attribute"} and member.value is not None
            is_shown = "dataclass" in cls.labels or not is_assigned
        else:
            is_shown = member.has_docstring and member.final_target.parent.path not in public
        if is_shown and not name.startswith("_"):
            yield name


def reference_page(module: griffe.Module, public: set[str]) -> str:
    """Write a page that has an entry for each name in `__all__`."""
    entries = []
    for name in module.exports:
        member = module[name]
        if member.is_module:
            entries.append(f"## {name}\n\nSee [{member.path}]({member.path}.md).")
        else:
            members = list(shown_members(member, public)) if member.is_class else []
            entries.append(f"::: {member.path}\n    options: {{members: {members}}}")
    summary = module.docstring.value if module.docstring else ""
    return "\n\n".join([f"# {module.path}", summary, *entries])


def root_page(name: str) -> str:
    """Read a page of the repository's root, with its links as seen from docs/."""
    text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
    for source, page in ROOT_PAGES.items():
        text = text.replace(f"]({source}", f"]({page}")
    return text


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages, and put the reference at the end of the navigation."""
    modules = list(public_modules(griffe.load("ponder", search_paths=[ROOT])))
    public = {module[name].canonical_path for module in modules for name in module.exports}
    reference = {f"reference/{each.path}.md": reference_page(each, public) for each in modules}
    config.nav.append({"API reference": list(reference)})
    pages = {page: root_page(name) for name, page in ROOT_PAGES.items()} | reference
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files
