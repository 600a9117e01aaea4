"""Loading users' code from `file.py:name` or `module:name`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import modulefinder
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mtrl_jax.errors import UserError, describe, suggest

PYTHON_OBJECT = "<Python object>"
"""What a saved recipe holds for a value that was passed from Python and has no name."""
_PREFIX = "mtrl_user_"


def import_file(path: Path) -> ModuleType:
    """Run a Python file once, under a module name that only its path and content get."""
    path = path.resolve()
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    name = f"{_PREFIX}{path.stem.replace('.', '_')}_{digest}"
    if name not in sys.modules:
        _make_importable(path.parent)
        # A child process finds a function by importing its module's name, which this file answers.
        stub = f"from {__name__} import run_file\nrun_file({str(path)!a}, __name__)\n"
        Path(_stub_folder().name, f"{name}.py").write_text(stub)
        try:
            run_file(str(path), name)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise UserError(f"{path} failed on import: {describe(error)}") from error
    return sys.modules[name]


def run_file(path: str, name: str) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def forget_files() -> None:
    """Make `import_file` run each file again, with its state as new."""
    for name in [name for name in sys.modules if name.startswith(_PREFIX)]:
        del sys.modules[name]


def import_object(reference: str) -> Any:
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise UserError(f"'{reference}' should be written as file.py:name or module:name.")
    if location.endswith(".py"):
        module = import_file(Path(location).expanduser())
    else:
        _make_importable(Path.cwd())
        try:
            module = importlib.import_module(location)
        except (Exception, SystemExit) as error:
            raise UserError(f"Cannot import '{location}': {describe(error)}") from error
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise UserError(f"{location} defines no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def import_function(reference: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(reference):
        return reference
    function = import_object(reference)
    if not callable(function):
        raise UserError(f"'{reference}' is a {type(function).__name__}, not a function.")
    return function


def reference_to(code: object) -> str | None:
    """The `module:name` under which another process would find it, if there is one."""
    name, module = getattr(code, "__name__", ""), str(getattr(code, "__module__", "__main__"))
    # Our own submodules are internal, and may move.
    module = "mtrl_jax" if module.startswith("mtrl_jax.") else module
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not code:
        return None
    return f"{sys.modules[module].__file__ if module.startswith(_PREFIX) else module}:{name}"


def source_of(code: object) -> str:
    """Of a function, or of `file.py:name` less the functions that it does not use. Else empty."""
    location, _, name = (code if isinstance(code, str) else "").rpartition(":")
    with suppress(OSError, TypeError, SyntaxError):  # importing it tells what is wrong
        if inspect.isfunction(code):
            return inspect.getsource(code)
        if location.endswith(".py"):
            body = ast.parse(Path(location).read_bytes()).body
            unused = {n.name: n for n in body if isinstance(n, ast.FunctionDef) and n.name != name}
            used = [node for node in body if node not in unused.values()]
            for node in used:
                names = [own.id for own in ast.walk(node) if isinstance(own, ast.Name)]
                used += [unused.pop(own) for own in names if own in unused]
            return "\n".join(map(ast.unparse, used))
    return ""


@cache
def _stub_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="mtrl-modules-")
    _make_importable(Path(folder.name))
    return folder


def local_modules(code: object) -> dict[str, Path]:
    """The modules that `file.py:name` imports from its folder, or those of `module:name`."""
    location = (code if isinstance(code, str) else "").rpartition(":")[0]
    path = Path(location)
    finder = modulefinder.ModuleFinder([str(path.parent if path.suffix == ".py" else Path.cwd())])
    with suppress(OSError, ImportError, SyntaxError):  # importing it tells what is wrong
        if path.suffix == ".py":
            finder.run_script(location)
            del finder.modules["__main__"]
        elif all(part.isidentifier() for part in location.split(".")):
            finder.import_hook(location)
    files = {name: vars(module)["__file__"] for name, module in finder.modules.items()}
    return {n: Path(file) for n, file in files.items() if file and not n.startswith("mtrl_jax")}


def _make_importable(folder: Path) -> None:
    # Last on the path, so that a user's `random.py` shadows nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
