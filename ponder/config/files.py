"""Finding and reading config files."""

import os
from pathlib import Path

from ponder.errors import PonderError, suggestion

MAX_BYTES = 1_000_000


def shipped_configs() -> dict[str, Path]:
    """Map the name of each config that comes with Ponder to its file."""
    package = Path(__file__).resolve().parents[1]
    # Inside the package in a wheel, and beside it in a checkout.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.gin"))}


def find_config(source: str | os.PathLike[str], beside: Path | None = None) -> Path:
    """Resolve a path, a run folder or a shipped config's name to a file.

    A relative path is tried from the folder `beside` first.
    """
    path, shipped = Path(source).expanduser(), shipped_configs()
    candidates = [beside / path] if beside else []
    candidates += [path, path / "config.gin"]
    name = os.fspath(source).removesuffix(".gin")
    candidates += [shipped[name]] if name in shipped else []
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    if (path / "run.json").is_file():
        raise PonderError(f"The run folder {path} has no config.gin.")
    raise PonderError(
        f"Unknown config {os.fspath(source)!r}: it is not a file, a run folder or one "
        f"that `ponder configs` lists.{suggestion(name, shipped)}"
    )


def read_config(path: Path) -> str:
    """Return a config's text."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise PonderError(f"{path} has {size:,} bytes; a config may have {MAX_BYTES:,}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PonderError(f"{path}, line {line}: not UTF-8. Save it as UTF-8.") from None
