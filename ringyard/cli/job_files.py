"""Local files, read into the `files` of a job's `run`."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.jobs import FILE_BYTES, FILES
from scheduler.model.names import shown


def read_files(paths: Sequence[Path], field: str, base: Path = Path()) -> dict[str, Any]:
    """A folder brings all below it. A path that is not below `base` arrives under its last part."""
    files: dict[str, Any] = {}
    sources: dict[str, Path] = {}
    size = 0
    for given in paths:
        is_below = not given.is_absolute() and ".." not in given.parts
        for source, name in _walk(base / given, given if is_below else Path((base / given).resolve().name), field):
            if name in sources and sources[name] != source:
                raise Invalid(f"{field}: {sources[name]} and {source} would both be {name}")
            size += 0 if name in sources else source.stat().st_size
            sources[name] = source
            if size > FILE_BYTES or len(sources) > FILES:
                raise TooLarge(f"{field}: {source} is past the limit of {FILES} files and {FILE_BYTES} bytes in all")
            content = base64.b64encode(source.read_bytes()).decode()
            files[name] = {"base64": content, "executable": bool(source.stat().st_mode & 0o100)}
    return files


def with_listed_files(request: dict[str, Any], file: Path) -> dict[str, Any]:
    """In a request's file, `files` may list paths in that file's folder, in place of their contents."""
    members = request.get("members")
    for shape in (request, *(members if isinstance(members, list) else ())):
        run = shape.get("run") if isinstance(shape, dict) else None
        if isinstance(run, dict) and isinstance(names := run.get("files"), list):
            field = f"{file}: run.files"
            for name in names:
                if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
                    raise Invalid(f"{field}: {shown(name)} is not a path inside the folder of {file.name}")
            run["files"] = read_files(list(map(Path, names)), field, file.parent)
    return request


def _walk(source: Path, name: Path, field: str) -> Iterator[tuple[Path, str]]:
    if not source.exists():
        raise Invalid(f"{field}: there is no file {source}")
    for path in source.rglob("*") if source.is_dir() else [source]:
        if path != source and path.is_symlink() and not path.resolve().is_relative_to(source.resolve()):
            raise Invalid(f"{field}: {path} is a link that leaves {source}")
        if path.is_file():
            yield path, (name / path.relative_to(source)).as_posix()
        elif path.is_symlink() or not path.is_dir():
            raise Invalid(f"{field}: {path} is neither a file nor a real folder")
