"""Puts a compiled model and its side files in place."""

from __future__ import annotations

import filecmp
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from ortkiln.artifacts.side_files import side_file_prefix
from ortkiln.errors import ArtifactError, OptionError
from ortkiln.models.model import Model
from ortkiln.models.paths import expand_user, is_unicode, names_folder


def parse_output(output: str | os.PathLike[str]) -> Path:
    if not isinstance(output, str | os.PathLike):
        raise OptionError(f"the output is a path, not {type(output).__name__}")
    path = expand_user(output).absolute()
    if names_folder(output):
        raise ArtifactError(f"cannot write {path}: it is a folder; name the file")
    if not is_unicode(path) or "\0" in str(path):
        raise ArtifactError(f"cannot write {str(path)!a}: ONNX Runtime takes only paths that are UTF-8 text")
    if path.suffix.lower() == ".ort":
        raise ArtifactError(f"cannot write {path}: ONNX Runtime would read it as its own format; end the name in .onnx")
    return path


def staged_name(output: Path) -> str:
    """Side files are named after it. ONNX Runtime insists on a suffix."""
    return output.name if output.suffix == ".onnx" else f"{output.name}.onnx"


def data_name(staged: str) -> str:
    """The side file for the weights of nodes that stay on the CPU provider."""
    return f"{staged}.data"


def require_free(path: Path, source: Model, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise ArtifactError(f"cannot write {path}: it is a folder")
    if _is_file_of(source, path):
        raise ArtifactError(f"cannot write {path}: it is a file of the source model")
    if not overwrite:
        raise ArtifactError(f"cannot write {path}: it exists; give --overwrite, or overwrite=True, to replace it")


def publish(staged: Path, output: Path, source: Model, overwrite: bool) -> tuple[Path, ...]:
    """Moves the model last, so that it never stands without its side files. Returns those."""
    files = (file for file in sorted(staged.parent.iterdir()) if file != staged and file.stat().st_size)
    side_files = {file: output.with_name(file.name) for file in files}
    moves = {file: to for file, to in side_files.items() if not (to.is_file() and filecmp.cmp(file, to, shallow=False))}
    moves[staged] = output
    for file, path in (side_files | moves).items():
        require_free(path, source, overwrite or file not in moves)
    earlier = _own_side_files(output) - set(side_files.values())
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for file, path in moves.items():
            if path != output and path.exists():
                undo.callback(path.replace(file.with_name(f"{file.name}.old")).replace, path)
            undo.callback(file.replace(path).unlink)
        undo.pop_all()
    if earlier:
        with suppress(OSError):  # The new model is in place, and a leftover does it no harm.
            _remove_unused(earlier, output.parent, source)
    return tuple(side_files.values())


def _own_side_files(output: Path) -> set[Path]:
    """Those that a compiled model at `output` names, and that have the names which compiling to there gives."""
    model, staged = Model(output), staged_name(output)
    if not output.is_file() or output.is_symlink() or not model.origin:
        return set()
    prefix = side_file_prefix(Path(staged))
    names = (name for name in model.named_files if name == data_name(staged) or name.startswith(prefix))
    return {output.with_name(name) for name in names if name == Path(name).name}


def _remove_unused(files: set[Path], folder: Path, source: Model) -> None:
    """A copy of the replaced model, under any name, may still need them."""
    needed = {folder / name for path in folder.iterdir() if path.is_file() for name in Model(path).named_files}
    for file in files - needed:
        if not _is_file_of(source, file):
            file.unlink(missing_ok=True)


def _is_file_of(model: Model, path: Path) -> bool:
    return path.exists() and any(file.exists() and path.samefile(file) for file in model.files())
