"""From config files to bindings, with every mistake caught before any work."""

import contextlib
import dataclasses
import difflib
import filecmp
import graphlib
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import gin

from ponder.config import gin_state
from ponder.config.files import find_config, read_config
from ponder.config.syntax import Binding, named_stream, read_bindings, unindented
from ponder.errors import PonderError, suggestion
from ponder.networks._keras import register_with_gin

MAX_INCLUDE_DEPTH = 16
MAX_FILES = 256
# Runs enter this scope to build the agents and envs that they evaluate.
EVALUATION_SCOPE = "evaluation"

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
            _check_macros(loader.bindings)
            _check_scopes(loader.bindings)
            _check_keras_parameters(loader.bindings)
            return cls(gin.config_str(), tuple(loader.used_import_paths()))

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
        except _UnknownName:
            # Keras takes seconds to import, so its names are learnt only when missed.
            register_with_gin()
            gin.clear_config()
            self.bindings, self._n_files = [], 0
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
        self.bindings += read_bindings(text, name)
        return named_stream(text, name)


class _UnknownName(PonderError):
    pass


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
        hint = suggestion(found[1], gin_state.configurable_names())
        hint = hint or " If it is yours, decorate it with @gin.configurable and import its module."
        problem, kind = f"unknown name {found[1]!r}.{hint}", _UnknownName
    elif found := re.search(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", problem):
        hint = suggestion(found[2], gin_state.parameter_names(found[1]))
        problem = f"{found[1]} has no parameter {found[2]!r}.{hint}"
    place = re.match(r'"(.*?),?",? line (\d+)\s*(.*)', places[0]) if places else None
    if place and not re.match(r".*, line \d+: ", problem):
        problem = f"{place[1]}, line {place[2]}: {problem}\n    {place[3]}"
    return kind(problem)


def _macro_name(binding: Binding) -> str:
    return f"{binding.scope}/{binding.selector}".lstrip("/")


def _check_macros(bindings: Sequence[Binding]) -> None:
    macros = {_macro_name(b): b for b in bindings if not b.parameter}
    used: set[str] = set()
    for binding in bindings:
        for name in _macros_in(binding):
            used.add(name)
            if name not in macros and not gin_state.is_constant(name):
                raise PonderError(
                    f"{binding.place}: the macro %{name} is not defined.{suggestion(name, macros)}"
                )
    for name in macros.keys() - used:
        # A spare macro is a slip on the command line, or if it is nearly a used one's name.
        # A stored config may hold one whose uses were overridden.
        place = macros[name].place
        is_near = difflib.get_close_matches(name, used, cutoff=0.85) and "config.gin," not in place
        if is_near or place.startswith("the binding"):
            hint = suggestion(name, used) or " A parameter is bound as Name.parameter."
            raise PonderError(f"{place}: nothing uses the macro {name!r}.{hint}")
    try:
        graphlib.TopologicalSorter({k: _macros_in(b) for k, b in macros.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise PonderError(
            f"{macros[cycle[0]].place}: the macros form a cycle: {' -> '.join(cycle)}."
        ) from None


def _macros_in(binding: Binding) -> list[str]:
    return [text[1:] for text in binding.references() if text.startswith("%")]


def _check_scopes(bindings: Sequence[Binding]) -> None:
    """Gin ignores a binding under a scope that is never entered, so refuse it."""
    entered = {EVALUATION_SCOPE}
    for binding in bindings:
        for text in binding.references():
            if text.startswith("@"):
                entered.update(text[1:].split("/")[:-1])
    for binding in bindings:
        for scope in binding.scope.split("/") if binding.parameter else ():
            if scope and scope not in entered:
                raise PonderError(
                    f"{binding.place}: nothing uses the scope {scope!r}, so this binding "
                    f"would be ignored. A scope is entered by a reference such as "
                    f"@{scope}/{binding.selector}.{suggestion(scope, entered)}"
                )
        if binding.scope == EVALUATION_SCOPE and binding.selector.split(".")[-1] == "Runner":
            raise PonderError(
                f"{binding.place}: only envs and agents are made in the scope "
                f"{EVALUATION_SCOPE!r}, so this binding would be ignored."
            )


def _check_keras_parameters(bindings: Sequence[Binding]) -> None:
    """Keras's classes take **kwargs, so gin lets any name through."""
    for _, selector, parameter, _, place in bindings:
        if parameter and gin_state.module_of(selector).startswith("keras."):
            if parameter in (known := gin_state.parameter_names(selector)):
                continue
            hint = suggestion(parameter, known)
            raise PonderError(f"{place}: {selector} has no parameter {parameter!r}.{hint}")
