"""Compile LLVM code to machine code, once in each process.

llvmlite brings its own code generator, so nothing needs a compiler. The code keeps no state and
starts no threads, which makes it safe to call from any thread and after a fork.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import addressof, c_char_p, c_int, c_void_p, py_object
from typing import Any

from latpred.core.locks import SETTING_UP

# The C library's functions that LLVM may call in place of an instruction.
_LIBRARY_FUNCTIONS = ("ceil", "floor", "sqrt", "log", "exp", "pow")


# Those of CPython's stable interface that compiled code may call.
_PYTHON_FUNCTIONS = ("PyArg_ParseTuple", "Py_BuildValue", "PyTuple_GetItem", "PyBytes_AsString")
_VARARGS = 1  # METH_VARARGS


class _Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class NativeModule:
    """Compiled functions. They last as long as the process."""

    def __init__(self, engine: Any, names: list[str]) -> None:
        self._engine = engine
        self._addresses = {name: engine.get_function_address(name) for name in names}
        self._methods: dict[str, _Method] = {}

    def address(self, name: str) -> int:
        return int(self._addresses[name])

    def function(self, name: str, *arguments: Any) -> Callable[..., None]:
        """Other threads run while it does. `arguments` are its ctypes types."""
        return ctypes.CFUNCTYPE(None, *arguments)(self.address(name))

    def builtin(self, name: str, owner: object) -> Callable[..., Any]:
        """A function `PyObject *name(owner, arguments)`, as one of Python's own.

        For microseconds of work, which a call through ctypes would double. It holds the GIL.
        """
        method = self._methods.setdefault(
            name, _Method(name.encode(), self.address(name), _VARARGS)
        )
        made: Callable[..., Any] = _new_builtin(addressof(method), owner, None)
        return made


_modules: dict[str, NativeModule] = {}  # by their source


@functools.cache
def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
    except (ImportError, OSError):
        return None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _PYTHON_FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], c_void_p).value)
    # Making an engine is what loads the process's own symbols.
    target = llvm.Target.from_triple(llvm.get_process_triple())
    llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.create_target_machine())
    # LLVM aborts the process over a function that it cannot find, so look first.
    found = all(llvm.address_of_symbol(name) or _in_process(name) for name in _LIBRARY_FUNCTIONS)
    return llvm if found else None


def is_available() -> bool:
    """False where llvmlite is missing, or the system forbids new code."""
    with SETTING_UP:
        return _llvm() is not None


def has_avx512() -> bool:
    return bool(_llvm().get_host_cpu_features().get("avx512f"))


def _in_process(function: str) -> bool:
    return os.name == "posix" and hasattr(ctypes.CDLL(None), function)


def _compile(source: str) -> NativeModule:
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1
    )
    parsed = llvm.parse_assembly(source)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return NativeModule(engine, [each.name for each in parsed.functions if not each.is_declaration])


def compiled(source: str) -> NativeModule:
    """Call this only if `is_available`."""
    with SETTING_UP:
        if source not in _modules:
            _modules[source] = _compile(source)
        return _modules[source]
