"""What runs in place of a public function that changes a file, or leaves work for later.

An audit hook can only refuse. These make the usual calls harmless instead, so that a constructor
that opens a log still builds, and they see the writers in C++ and Rust that no audit event shows.
Each takes the real function first, and passes any call on that is not a guarded user's.
"""

import os
import shutil
import signal
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlzoo.guard import shadows
from rlzoo.guard.callers import Caller, guarded_caller, threads
from rlzoo.guard.reports import note, stop

Function = Callable[..., Any]
WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC


def caller_now() -> Caller | None:
    return None if shadows.is_unwatched() else guarded_caller()


def protected(given: object) -> tuple[Caller, Path] | None:
    """The user's line and their file that it would change. None if it may go ahead."""
    if (caller := caller_now()) and (path := shadows.as_path(given)):
        return (caller, path) if shadows.is_protected(path, caller) else None
    return None


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


# Where a path leads


def _for_reading(given: Any) -> Any:
    if shadows.has_shadows() and (path := shadows.as_path(given)):
        shadow = shadows.shadow_of(path)
        if shadow and shadow.exists() and caller_now():
            return str(shadow)
    return given


def _for_writing(given: Any, *, keeps_content: bool = False) -> Any:
    # `tempfile` opens a folder to make a file without a name.
    if (found := protected(given)) is None or found[1].is_dir():
        return given
    caller, path = found
    note(caller, f"write {shown(path)}")
    return str(shadows.make_shadow(path, content=path if keeps_content else None))


def _for_updating(given: Any) -> Any:
    return _for_writing(given, keeps_content=True)


def _for_sqlite(given: Any) -> Any:
    # The audit hook judges a URI.
    is_file = given not in ("", ":memory:") and not str(given).startswith("file:")
    return _for_updating(given) if is_file else given


def _for_database(given: Any) -> Any:
    """dbm adds suffixes to the path, and writes its files again when the object is freed."""
    if (found := protected(given)) is None:
        return given
    path = found[1]
    is_new, shadow = shadows.shadow_of(path) is None, Path(_for_updating(given))
    with shadows.unwatched():
        for suffix in (".db", ".dat", ".dir", ".pag") if is_new else ():
            if (part := Path(f"{path}{suffix}")).is_file():
                shutil.copyfile(part, f"{shadow}{suffix}")
    return str(shadow)


def _path_at(position: int, keyword: str, lead: Callable[[Any], Any]) -> Function:
    def call(real: Function, /, *args: Any, **named: Any) -> Any:
        if position < len(args):
            args = (*args[:position], lead(args[position]), *args[position + 1 :])
        elif keyword in named:
            named[keyword] = lead(named[keyword])
        return real(*args, **named)

    return call


def _open(real: Function, /, file: Any, mode: Any = "r", *args: Any, **named: Any) -> Any:
    if set(str(mode)).isdisjoint("wax+"):
        return real(_for_reading(file), mode, *args, **named)
    return real(_for_writing(file, keeps_content="w" not in mode), mode, *args, **named)


def _os_open(real: Function, /, path: Any, flags: int, *args: Any, **named: Any) -> Any:
    if not flags & WRITING:
        return real(_for_reading(path), flags, *args, **named)
    return real(_for_writing(path, keeps_content=not flags & os.O_TRUNC), flags, *args, **named)


def _hdf5(
    real: Function, file: Any, /, name: Any, mode: Any = "r", *args: Any, **named: Any
) -> Any:
    path = _for_reading(name) if mode == "r" else _for_writing(name, keeps_content=mode != "w")
    return real(file, path, mode, *args, **named)


def _mapped(real: Function, /, filename: Any, shared: Any = False, *args: Any, **named: Any) -> Any:
    """What is written to a shared mapping goes into its file."""
    path = _for_updating(filename) if shared else _for_reading(filename)
    return real(path, shared, *args, **named)


def _session(real: Function, session: Any, /, *args: Any, **named: Any) -> Any:
    """ONNX Runtime writes the optimised model to a path that is one of the session's options."""
    options = args[1] if len(args) > 1 else named.get("sess_options")
    if path := getattr(options, "optimized_model_filepath", ""):
        options.optimized_model_filepath = _for_writing(path)  # type: ignore[union-attr]
    return real(session, *args, **named)


# Changes that are skipped


def _first(args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return args[0] if args else named.get("path")


def _remove(real: Function, /, *args: Any, **named: Any) -> Any:
    if found := protected(_first(args, named)):
        shadows.drop_shadow(found[1])
        if os.path.lexists(found[1]):
            note(found[0], f"remove {shown(found[1])}")
        return None
    # The files in a tree are removed by names that are relative to a descriptor.
    with shadows.unwatched():
        return real(*args, **named)


def _change(real: Function, /, *args: Any, **named: Any) -> Any:
    if found := protected(_first(args, named)):
        return note(found[0], f"change {shown(found[1])}")
    return real(*args, **named)


def _touch(real: Function, /, *args: Any, **named: Any) -> Any:
    found = protected(_first(args, named))
    if found and not found[1].exists() and not shadows.shadow_of(found[1]):
        # Path.touch makes the file once this has failed.
        raise FileNotFoundError(found[1])
    return _change(real, *args, **named)


def _mkdir(real: Function, /, *args: Any, **named: Any) -> Any:
    if (found := protected(_first(args, named))) is None:
        return real(*args, **named)
    caller, path = found
    # One that exists is no error, since the code may believe that it has just removed it.
    if not path.exists():
        note(caller, f"make the folder {shown(path)}")
        shadows.make_shadow(path, content=None).mkdir(exist_ok=True)
    return None


def _give_name(verb: str, real: Function, /, src: Any, dst: Any, *args: Any, **named: Any) -> Any:
    """A rename or a link. The new name gets a copy, and the old one stays."""
    # What a symbolic link points to is only text, and may be relative to the link.
    found = protected(dst) or (protected(src) if real.__name__ != "symlink" else None)
    if found is None:
        return real(src, dst, *args, **named)
    note(found[0], f"{verb} {os.fsdecode(src)} to {os.fsdecode(dst)}")
    content = Path(os.fsdecode(_for_reading(src)))
    if target := shadows.as_path(dst):
        shadows.drop_shadow(target)
        shadows.make_shadow(target, content=content)
    return None


# Work that is left for later


def _own_line() -> Caller | None:
    """The user's line, if it makes this call itself and not through a library."""
    caller = caller_now()
    return caller if caller and not caller.modules else None


def _at_exit(real: Function, function: Any, /, *args: Any, **named: Any) -> Any:
    return function if _own_line() else real(function, *args, **named)


def _finalize(
    real: Function, finalizer: "weakref.finalize[Any, Any]", /, *args: Any, **named: Any
) -> None:
    real(finalizer, *args, **named)
    if _own_line():
        finalizer.detach()


def _signal(real: Function, /, signalnum: int, handler: Any) -> Any:
    return signal.getsignal(signalnum) if _own_line() else real(signalnum, handler)


def _alarm(real: Function, /, *args: Any) -> Any:
    # Without the script's handler, the signal would end the process.
    return 0 if _own_line() else real(*args)


def _start_thread(real: Function, thread: threading.Thread, /) -> Any:
    caller = caller_now()
    if caller and not (caller.importing or caller.in_tool or thread.ident):
        threads[thread] = caller
        thread.daemon = True
    return real(thread)


def _start_process(real: Function, process: Any, /) -> Any:
    starts_program("a process")
    return real(process)


def starts_program(program: str) -> None:
    if (caller := caller_now()) and not (caller.importing or caller.in_tool):
        stop(caller, f"start {program}")


#: By `module:attribute`. A module that is not imported yet gets its substitutes later.
SUBSTITUTES: dict[str, Function] = {
    "builtins:open": _open,
    "io:open": _open,
    "os:open": _os_open,
    "os:listdir": _path_at(0, "path", _for_reading),
    "os:scandir": _path_at(0, "path", _for_reading),
    "os:mkdir": _mkdir,
    "os:mkfifo": _path_at(0, "path", _for_writing),
    "os:remove": _remove,
    "os:unlink": _remove,
    "os:rmdir": _remove,
    "shutil:rmtree": _remove,
    "os:rename": partial(_give_name, "rename"),
    "os:replace": partial(_give_name, "rename"),
    "os:link": partial(_give_name, "link"),
    "os:symlink": partial(_give_name, "link"),
    "os:chmod": _change,
    "os:utime": _touch,
    "os:truncate": _path_at(0, "path", _for_updating),
    "logging:FileHandler.__init__": _path_at(1, "filename", _for_writing),
    "sqlite3:connect": _path_at(0, "database", _for_sqlite),
    "shelve:DbfilenameShelf.__init__": _path_at(1, "filename", _for_database),
    "dbm:open": _path_at(0, "file", _for_database),
    "dbm.dumb:open": _path_at(0, "file", _for_database),
    "numpy:savetxt": _path_at(0, "fname", _for_writing),
    "torch:from_file": _mapped,
    "torch:save": _path_at(1, "f", _for_writing),
    "torch.serialization:save": _path_at(1, "f", _for_writing),
    "torch.jit:save": _path_at(1, "f", _for_writing),
    "torch.jit:load": _path_at(0, "f", _for_reading),
    "torch.jit:ScriptModule.save": _path_at(1, "f", _for_writing),
    "torch.jit:RecursiveScriptModule.save": _path_at(1, "f", _for_writing),
    "torch.jit:ScriptFunction.save": _path_at(1, "filename", _for_writing),
    "torch.jit:RecursiveScriptModule._save_for_lite_interpreter": _path_at(1, "f", _for_writing),
    "torch.autograd.profiler:profile.export_chrome_trace": _path_at(1, "path", _for_writing),
    "torch.export:save": _path_at(1, "f", _for_writing),
    "torch.package:PackageExporter.__init__": _path_at(1, "f", _for_writing),
    "safetensors.torch:save_file": _path_at(1, "filename", _for_writing),
    "safetensors.torch:load_file": _path_at(0, "filename", _for_reading),
    "safetensors.numpy:save_file": _path_at(1, "filename", _for_writing),
    "safetensors.numpy:load_file": _path_at(0, "filename", _for_reading),
    "cv2:imwrite": _path_at(0, "filename", _for_writing),
    "cv2:VideoWriter": _path_at(0, "filename", _for_writing),
    "mujoco:mj_saveModel": _path_at(1, "filename", _for_writing),
    "mujoco:mj_saveLastXML": _path_at(0, "filename", _for_writing),
    "onnxruntime:InferenceSession.__init__": _session,
    "h5py:File.__init__": _hdf5,
    "pandas:DataFrame.to_parquet": _path_at(1, "path", _for_writing),
    "pyarrow.parquet:ParquetWriter.__init__": _path_at(1, "where", _for_writing),
    "atexit:register": _at_exit,
    "weakref:finalize.__init__": _finalize,
    "signal:signal": _signal,
    "signal:alarm": _alarm,
    "threading:Thread.start": _start_thread,
    "multiprocessing.process:BaseProcess.start": _start_process,
}
