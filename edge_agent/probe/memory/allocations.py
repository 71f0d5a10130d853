"""Samples the host's allocations, through the hooks in `native/allocation_hooks.c`.

`tracemalloc` is not used: it slows every allocation, and in several releases of Python its `stop` can crash.
"""

from __future__ import annotations

import _thread
import heapq
import struct
import sys
from operator import itemgetter
from types import CodeType
from typing import Any

from ..capture_wire import UnavailableError
from ..native import libraries
from ..support.object_search import instances
from .heap_snapshots import Stack

# Byte offsets for each Python release: the thread state's C frame (0 if it has none); the current frame, in
# the C frame or else in the thread state; and a frame's caller, code and instruction.
_LAYOUTS = {
    (3, 9): (0, 24, 24, 32, 104),
    (3, 10): (0, 24, 24, 32, 96),
    (3, 11): (56, 8, 48, 32, 56),
    (3, 12): (56, 0, 8, 0, 56),
    (3, 13): (0, 72, 8, 0, 56),
    (3, 14): (0, 72, 8, 0, 56),
}
# Before 3.11 an instruction is a 32-bit index, and since then an address.
_HAS_ADDRESSES = sys.version_info >= (3, 11)
# Code that the interpreter puts between frames for its own purposes.
_SHIM_FILES = "<shim>", "__init__"
# Before an object come the garbage collector's header and, if its type has one of these flags, two pointers.
_HEADER_BYTES = 16
_MANAGED_FLAGS = 1 << 3 | 1 << 4
# In NumPy's table of C functions: its version, and since 1.22 its allocator, which follows a 128-byte name.
_NUMPY_VERSION, _NUMPY_HANDLER, _NUMPY_1_22, _NUMPY_ALLOCATOR_OFFSET = 211, 306, 0xF, 128
_MAX_OLD_TENSORS = 20_000
_ROW = struct.Struct("3q")

_users = 0
_sampler: Sampler | None = None
# Also held during a snapshot, so that the samples are not cleared meanwhile.
_lock = _thread.RLock()


def acquire(frames: int) -> Sampler:
    """Sample allocations until `release`. A memory history and a capture share one sampler."""
    global _users, _sampler  # noqa: PLW0603
    with _lock:
        if _sampler is None:
            _sampler = Sampler(frames)
        elif not _sampler.is_on:
            _sampler.start()
        _users += 1
        return _sampler


def release() -> None:
    """Undo one `acquire`."""
    global _users, _sampler  # noqa: PLW0603
    with _lock:
        _users = max(_users - 1, 0)
        if _sampler and not _users:
            _sampler.stop()
            _sampler = None


def after_fork() -> None:
    """In a forked child, stop the sampling that the parent started."""
    global _users, _lock
    _users, _lock = 0, _thread.RLock()
    release()


def _load() -> Any:
    # Other releases and builds have another frame layout, and the hooks rely on the GIL.
    if sys.version_info[:2] not in _LAYOUTS or {"t", "d"} & set(sys.abiflags):
        raise UnavailableError(
            f"The host's memory cannot be traced in Python {sys.version.split()[0]}{sys.abiflags}: that "
            "needs a release from 3.9 to 3.14 that is neither free-threaded nor a debug build."
        )
    try:
        return libraries.load("allocation_hooks", holds_gil=True)
    except OSError as error:
        raise UnavailableError(f"The host's memory cannot be traced: {error}.") from error


class Sampler:
    """Samples from construction until `stop`."""

    def __init__(self, frames: int) -> None:
        hooks = self._hooks = _load()
        import ctypes

        hooks.is_sampling.restype = hooks.is_noted.restype = ctypes.c_bool
        hooks.new_tensors.restype = ctypes.py_object
        hooks.is_noted.argtypes = hooks.watch_numpy.argtypes = [ctypes.c_size_t]
        hooks.watch_tensors.argtypes = [ctypes.py_object, ctypes.c_size_t]
        hooks.measure.argtypes = [ctypes.py_object, ctypes.c_size_t, ctypes.c_size_t]
        max_nodes = ctypes.c_uint32.in_dll(hooks, "max_nodes").value
        self._max_rows = ctypes.c_uint32.in_dll(hooks, "max_blocks").value
        self._sampling_bytes = ctypes.c_uint64.in_dll(hooks, "max_sampling_bytes")

        class Node(ctypes.Structure):
            _fields_ = (
                ("code", ctypes.py_object),
                *((name, ctypes.c_uint64) for name in ("instruction", "hash", "bytes", "blocks")),
                *((name, ctypes.c_uint32) for name in ("caller", "next")),
            )

        self._nodes = (Node * max_nodes).in_dll(hooks, "nodes")
        self._is_full = ctypes.c_bool.in_dll(hooks, "is_full")
        self._rows = ctypes.create_string_buffer(self._max_rows * _ROW.size)
        line_of = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_int)
        self._line_of = line_of(("PyCode_Addr2Line", ctypes.pythonapi))
        self._frames = frames
        self._stacks: dict[int, Stack] = {}
        self._torch: Any = None
        self.start()

    @property
    def is_on(self) -> bool:
        """False also if the job has stopped a `tracemalloc` older than our hooks, which removes the hooks."""
        return bool(self._hooks.is_sampling())

    @property
    def sampling_bytes(self) -> int:
        """The size from which every block has been sampled. It rises in a job that allocates very fast."""
        return self._sampling_bytes.value

    @property
    def is_full(self) -> bool:
        """Whether a block or a stack has been dropped because a table was full."""
        return self._is_full.value

    def start(self) -> None:
        """Start sampling, and forget any earlier samples."""
        with _lock:
            self.stop()
            mask = (1 << (64 if _HAS_ADDRESSES else 32)) - 1
            self._hooks.start(struct.pack("6Q", *_LAYOUTS[sys.version_info[:2]], mask), self._frames)
            try:
                self._watch_libraries()
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        self._hooks.stop()
        self._stacks, self._torch = {}, None

    def snapshot(self, max_stacks: int) -> list[tuple[Stack, int, int]]:
        """Return the stacks that hold the most memory, with their bytes and blocks."""
        with _lock:
            if not self.is_on:
                raise UnavailableError("The job changed Python's allocator, which ended the tracing.")
            self._watch_libraries()
            if self._torch:
                self._measure(self._hooks.new_tensors())
            count = self._hooks.snapshot(self._rows, self._max_rows)
            rows = _ROW.iter_unpack(memoryview(self._rows)[: count * _ROW.size].tobytes())
            largest = heapq.nlargest(max_stacks, rows, key=itemgetter(1))
            return [(self._stack(node), size, blocks) for node, size, blocks in largest]

    def _stack(self, number: int) -> Stack:
        if number and number not in self._stacks:
            node = self._nodes[number]
            code, callers = node.code, self._stack(node.caller)
            if _HAS_ADDRESSES:
                offset = node.instruction - id(code) - CodeType.__basicsize__
            else:
                offset = node.instruction * (2 if sys.version_info >= (3, 10) else 1)
            # A frame that has not begun is at -1.
            line = max(self._line_of(code, offset if 0 <= offset < 1 << 31 else -1), 0)
            is_shim = code.co_filename in _SHIM_FILES
            self._stacks[number] = callers if is_shim else ((code.co_filename, line, code.co_name), *callers)
        return self._stacks.get(number, ())

    def _watch_libraries(self) -> None:
        """Hook NumPy and torch. This is called repeatedly, because a process may import them at any time."""
        if allocator := _numpy_allocator():
            self._hooks.watch_numpy(allocator)
        torch = sys.modules.get("torch")
        if self._torch or torch is None or getattr(torch.__spec__, "_initializing", False):
            return
        is_managed = sys.version_info >= (3, 11) and torch.Tensor.__flags__ & _MANAGED_FLAGS
        preheader = _HEADER_BYTES * (2 if is_managed else 1)
        self._hooks.watch_tensors(torch.Tensor, preheader)
        # If the hooks missed a tensor being freed, a snapshot would read freed memory. Try several times,
        # because another thread may reuse the address.
        if not any(self._sees_end_of_tensor(torch, preheader) for _ in range(5)):
            self.stop()
            raise UnavailableError(f"The host's memory cannot be traced with torch {torch.__version__}.")
        self._torch = torch
        # Measure older tensors too, so that a queue that frees them for new ones does not look like a leak.
        self._measure((instances(torch.Tensor, torch.nn.Parameter) or [])[:_MAX_OLD_TENSORS])

    def _sees_end_of_tensor(self, torch: Any, preheader: int) -> bool:
        with torch._C.DisableTorchFunction():
            tensor = torch.empty(0, device="cpu")
        address = id(tensor) - preheader
        was_noted = self._hooks.is_noted(address)
        del tensor
        return was_noted and not self._hooks.is_noted(address)

    def _measure(self, tensors: list[Any]) -> None:
        """Measure the tensors. Empty the list on the way, so that it keeps no tensor alive for long."""
        torch, hooks = self._torch, self._hooks
        # A tensor subclass or a torch function mode would run the job's code.
        with torch._C.DisableTorchFunction():
            tensors.reverse()
            while tensors:
                tensor, key, size = tensors.pop(), 0, 0
                try:
                    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
                        storage = tensor.untyped_storage()
                        size = storage.nbytes()
                        # Skip the symbolic sizes of `torch.compile`, and NumPy's memory, which is counted.
                        if type(size) is int and (
                            storage.resizable() or not hooks.is_noted(storage.data_ptr())
                        ):
                            key = storage._cdata
                except RuntimeError:  # It is sparse, or has no storage.
                    pass
                hooks.measure(tensor, key, size if key else 0)


def _numpy_allocator() -> int:
    """Return the address of the functions with which NumPy allocates arrays, or 0."""
    import ctypes

    modules = (sys.modules.get(f"numpy.{core}._multiarray_umath") for core in ("_core", "core"))
    capsule = next(filter(None, (vars(each).get("_ARRAY_API") for each in modules if each)), None)
    if capsule is None:
        return 0
    prototype = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    contents = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = (ctypes.c_size_t * (_NUMPY_HANDLER + 1)).from_address(contents(capsule, None))
    if ctypes.PYFUNCTYPE(ctypes.c_uint)(table[_NUMPY_VERSION])() < _NUMPY_1_22:
        return 0
    handler = ctypes.py_object.from_address(table[_NUMPY_HANDLER]).value
    return int(contents(handler, b"mem_handler")) + _NUMPY_ALLOCATOR_OFFSET
