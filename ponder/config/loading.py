"""From config files to bindings, with every mistake caught before any work."""

import contextlib
import dataclasses
import filecmp
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import gin

from ponder.config import gin_state
from ponder.config.checks import check_bindings
from ponder.config.files import find_config, read_config
from ponder.config.keras_names import is_keras_name, keras_selectors
from ponder.config.syntax import Binding, named_stream, read_bindings, unindented
from ponder.config.writing import write_bindings
from ponder.errors import PonderError, suggestion
from ponder.networks.keras.importing import register_with_gin
from ponder.networks.torch.importing import classes_for_gin

MAX_INCLUDE_DEPTH = 16
MAX_FILES = 256
# A reference to one of PyTorch's classes, or a binding of one.
_TORCH_NAME = re.compile(r"^(?:[^#\n]*@)?(?:[\w.]+/)*torch\.(?:optim|nn)\.", re.MULTILINE)

Source = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked set of gin bindings.

    Attributes:
        text: The bindings as one gin file, with includes and overrides resolved.
        import_paths: The folders where its `import` lines look for users' modules.
    """

    text: str
    import_paths: tuple[str, ...] = ()

    @classmethod
    def load(
        cls,
        sources: Sequence[Source],
        bindings: Sequence[str] = (),
        import_paths: Sequence[str] = (),
    ) -> "Config":
        """Read files, or shipped configs by name, and then `bindings`. The last wins."""
        paths = [find_config(source) for source in sources]
        loader = _Loader([*import_paths, str(Path.cwd())])
        with gin_state.isolated():
            loader.parse(paths, bindings)
            check_bindings(loader.bindings)
            text, unwritten = write_bindings()
            if unwritten:
                raise PonderError(
                    f"A module that the config imports binds {unwritten[0]} to a Python object, "
                    "which a config cannot hold. Make it configurable, and bind it as @Name."
                )
            return cls(text, tuple(loader.used_import_paths()))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put these bindings in force, alone, and bring back the others afterwards."""
        with gin_state.isolated():
            _Loader(self.import_paths).parse([], [self.text])
            yield


class _Loader:
    def __init__(self, import_paths: Sequence[str]) -> None:
        self.bindings: list[Binding] = []
        self._import_paths = list(import_paths)
        self._open: list[Path] = []
        self._n_files = 0
        _extend_sys_path(import_paths)

    def parse(self, paths: Sequence[Path], texts: Sequence[str]) -> None:
        try:
            self._parse(paths, texts)
        except _KerasName:
            # Keras takes seconds to import, so other misspelt names are looked for first.
            with gin_state.standing_in_for(keras_selectors()):
                self._parse(paths, texts)
            register_with_gin()
            self._parse(paths, texts)
        self._check_modules()

    def used_import_paths(self) -> list[str]:
        """List the folders that hold a module that the config imports."""
        return list(dict.fromkeys(folder for _, folder, _ in self._own_modules()))

    def _own_modules(self) -> Iterator[tuple[str, str, Path]]:
        """List each imported name with each of this config's folders that has it, and its path."""
        imports = re.findall(r"^(?:import|from) (\w+)", gin.config_str(), re.MULTILINE)
        for folder, name, end in itertools.product(self._import_paths, imports, ("", ".py")):
            if (path := Path(folder, name + end)).exists():
                yield name, folder, path

    def _check_modules(self) -> None:
        """Python imports a name once, so another config's module may stand in for this one's."""
        files: dict[str, list[Path]] = {}
        for name, _, path in self._own_modules():
            files.setdefault(name, []).append(path if path.is_file() else path / "__init__.py")
        for name, own in files.items():
            loaded = getattr(sys.modules.get(name), "__file__", None)
            own = [path for path in own if path.is_file()]
            if not (own and loaded and Path(loaded).is_file()):
                continue
            if not any(filecmp.cmp(path, loaded, shallow=False) for path in own):
                raise PonderError(
                    f"The config imports {own[0]}, but this process has loaded {loaded} "
                    "under that name. Rename one of them, or use a new process."
                )

    def _parse(self, paths: Sequence[Path], texts: Sequence[str]) -> None:
        self.bindings, self._n_files = [], 0
        try:
            with gin_state.includes_read_by(self._read):
                for path in paths:
                    gin.parse_config_file(str(path))
                for text in texts:
                    gin.parse_config(self._scan(text.strip(), "the binding"))
        except (ValueError, KeyError, ImportError, SyntaxError, NameError, AttributeError) as error:
            raise _explain(error) from None

    @contextlib.contextmanager
    def _read(self, name: str) -> Iterator[io.StringIO]:
        path = find_config(name, self._open[-1].parent if self._open else None)
        if path in self._open:
            cycle = [*self._open[self._open.index(path) :], path]
            names = " -> ".join(step.name for step in cycle)
            raise PonderError(f"the includes form a cycle: {names}.")
        self._n_files += 1
        if len(self._open) >= MAX_INCLUDE_DEPTH or self._n_files > MAX_FILES:
            raise PonderError(
                f"includes may nest {MAX_INCLUDE_DEPTH} deep and name {MAX_FILES} files."
            )
        text = read_config(path)
        if re.search(r"^\s*(import|from)\s", text, re.MULTILINE):
            self._import_paths.append(str(path.parent))
            _extend_sys_path([str(path.parent)])
        self._open.append(path)
        try:
            yield self._scan(text, str(path))
        finally:
            self._open.pop()

    def _scan(self, text: str, name: str) -> io.StringIO:
        text = unindented(text)
        if _TORCH_NAME.search(text):
            gin_state.register_by_full_names(classes_for_gin())
        self.bindings += read_bindings(text, name)
        return named_stream(text, name)


class _KerasName(PonderError):
    """The config names a class of Keras's, which is not imported yet."""


def _extend_sys_path(folders: Sequence[str]) -> None:
    # They stay, so that modules can import lazily and worker processes find them.
    sys.path += [folder for folder in folders if folder not in sys.path]


def _explain(error: Exception) -> PonderError:
    """Rewrite one of gin's errors with its place first, and a suggestion last."""
    problem, *places = str(error).split("\n  In file ")
    problem, kind = problem.strip(), PonderError
    if found := re.search(
        r"No configurable matching (?:reference )?'@?(?:[^']*/)?([\w.]+)", problem
    ):
        of_keras = [selector.rpartition(".")[2] for selector in keras_selectors()]
        hint = suggestion(found[1], {*gin_state.configurable_names(), *of_keras} - {found[1]})
        hint = hint or " If it is yours, decorate it with @gin.configurable and import its module."
        problem = f"unknown name {found[1]!r}.{hint}"
        kind = _KerasName if is_keras_name(found[1]) else kind
    elif found := re.search(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", problem):
        hint = suggestion(found[2], gin_state.parameter_names(found[1]))
        problem = f"{found[1]} has no parameter {found[2]!r}.{hint}"
    place = re.match(r'"(.*?),?",? line (\d+)\s*(.*)', places[0]) if places else None
    if place and not re.match(r".*, line \d+: ", problem):
        problem = f"{place[1]}, line {place[2]}: {problem}\n    {place[3]}"
    return kind(problem)
