"""`cleanpod fork`: a copy of a script with the shared code, which no upgrade of cleanpod changes."""

import importlib.util
from pathlib import Path


def folder_of(package: str) -> Path:
    """Returns a package's folder without importing it."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return Path(spec.origin).parent


SHARED = folder_of("cleanpod_utils")
SCRIPTS = {path.stem: path for path in sorted(folder_of("cleanpod").glob("[a-z]*.py"))}


def fork(script: str, folder: Path) -> None:
    """Copies a script and the shared code. Several forks may share a folder, and nothing is overwritten."""
    copy = folder / f"{script}.py"
    if copy.exists() or copy.is_symlink():
        raise FileExistsError(f"{copy} exists already")
    sources = {folder / path.relative_to(SHARED.parent): path for path in SHARED.rglob("*.py")}
    for path, source in sources.items():
        if path.is_symlink() or path.exists() and path.read_bytes() != source.read_bytes():
            raise FileExistsError(f"{path} exists already, and differs from ours")
    for path, source in (sources | {copy: SCRIPTS[script]}).items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source.read_bytes())
    print(f"wrote {copy}; run it with python")
