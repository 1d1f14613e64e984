"""How kernels are compiled, cached and spread over threads."""

import hashlib
import logging
import threading
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, sigutils
from numba.extending import intrinsic, register_jitable
from platformdirs import user_cache_path

from mlx_batch.mlx_kernels.cpu.isa import FORM
from mlx_batch.mlx_kernels.ops import HostArray

Function = Callable[..., Any]
Team = tuple[int, int, HostArray]  # This thread's number, how many there are, and counters.
_LINE = 8  # Counters are a cache line apart: one for all, and then three for each thread.

_give_way = types.ExternalFunction("sched_yield", types.int32())

log = logging.getLogger(__name__)
_INNER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_one_at_a_time = threading.Lock()  # Numba's fallback thread pool aborts if it is entered twice.


def helper(function: Function) -> Function:
    """Compile a function for kernels to call. It may not allocate, so it counts no references."""
    compiled: Function = numba.njit(_nrt=False, **_INNER)(function)
    return compiled


def inlined(function: Function) -> Function:
    """A helper that is compiled anew into each caller, with the constants given there."""
    compiled: Function = numba.njit(_nrt=False, forceinline=True, **_INNER)(function)
    return compiled


@intrinsic
def _call(_: Any, address: Any, team: Any, arguments: Any) -> Any:
    """Call a kernel's work. Called by name, it would be compiled again in each of four wrappers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        kinds, convention = (team, *arguments), context.call_conv
        kind = convention.get_function_type(types.void, kinds).as_pointer()
        values = args[1], *cgutils.unpack_tuple(builder, args[2])
        work = builder.inttoptr(args[0], kind)
        status, _ = convention.call_function(builder, work, types.void, kinds, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)

    return types.void(address, team, arguments), emit


def _launch(address: int, threads: int, arguments: tuple[Any, ...]) -> None:
    counters = np.empty((1 + 3 * threads) * _LINE, np.int64)
    for i in range(len(counters)):  # Not np.zeros, which Numba would spread over the threads.
        counters[i] = 0
    if threads == 1:  # Starting the other threads takes longer than many a small job.
        _call(address, (np.int64(0), threads, counters), arguments)
        return
    for thread in numba.prange(threads):
        _call(address, (np.int64(thread), threads, counters), arguments)


class Kernel:
    """`kernel(threads, *arguments)` runs `work(team, *arguments)` on each thread."""

    def __init__(self, signature: str, work: Function) -> None:
        """signature: the arguments' types."""
        self._signature, self._work, self._address = signature, work, 0

    def load(self) -> None:
        """Compile it, or read it from the cache. The first call would otherwise."""
        if not self._address:
            kinds = sigutils.normalize_signature(self._signature)[0]
            team = types.Tuple((types.int64, types.int64, types.int64[::1]))
            self._launch = self._compile(
                _launch, (types.int64, types.int64, types.Tuple(kinds)), parallel=True, nogil=True
            )
            [self._code] = self._compile(
                self._work, (team, *kinds), error_model="numpy"
            ).overloads.values()
            self._address = self._code.library.get_pointer_to_function(
                self._code.fndesc.mangled_name
            )

    def _compile(self, function: Function, kinds: tuple[Any, ...], **options: Any) -> Any:
        # A copy under its own name: processes that add to one function's cache can mix it up.
        copy = FunctionType(function.__code__, function.__globals__)
        checksum = zlib.crc32(self._signature.encode())
        copy.__qualname__ = f"{function.__name__}_{self._work.__name__}_{checksum:x}"
        # Numba reads this setting once for each function, as it is decorated.
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
        compiled = numba.njit(cache=True, no_cfunc_wrapper=True, **options)(copy)
        numba.config.CACHE_DIR = users_folder
        compiled.compile(types.void(*kinds))
        compiled.disable_compile()
        return compiled

    def __call__(self, threads: int, *arguments: Any) -> None:
        with _one_at_a_time:
            self.load()
            self._launch(self._address, threads, arguments)


def kernel(signature: str) -> Callable[[Function], Kernel]:
    return partial(Kernel, signature)


@cache
def _cache_folder() -> str:
    """Numba notices changes to one source file only, so the name covers all that kernels use."""
    here = Path(__file__).parent
    digest = hashlib.sha256(f"{here} {numba.__version__}".encode())
    for path in [*sorted(here.glob("*.py")), here.parent / "ops.py"]:
        digest.update(path.read_bytes())
    root = Path(numba.config.CACHE_DIR or user_cache_path("mlx-batch"))
    folder = root / f"kernels-{FORM.name}-{digest.hexdigest()[:12]}"
    if not folder.exists():
        log.info("Compiling the CPU kernels (%s): once only, in under a minute.", FORM.name)
    return str(folder)


@intrinsic
def _add(_: Any, team: Any, counter: Any, amount: Any) -> Any:
    """Atomically, returning the value from before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        array = context.make_array(team[2])(context, builder, builder.extract_value(args[0], 2))
        address = builder.gep(array.data, [builder.mul(args[1], args[1].type(_LINE))])
        return builder.atomic_rmw("add", address, args[2], "acq_rel")

    return types.int64(team, types.int64, types.int64), emit


@helper
def share(team: Team, count: int) -> range:
    """This thread's even part of range(count), for work too light to be worth tasks."""
    return range(count * team[0] // team[1], count * (team[0] + 1) // team[1])


@helper
def take_task(team: Team, stage: int, count: int) -> int:
    """One of the stage's `count` tasks, or -1 once all have been taken.

    A thread does its own part in order, as the processor fetches far ahead only along a long run
    of memory. Then it helps the others, so one that is held up simply does fewer.
    """
    own, threads = team[0], team[1]
    helped = (3 * own + 1) * _LINE + stage  # How many threads' parts it has found empty.
    while team[2][helped] < threads:
        part = (own + team[2][helped]) % threads
        task: int = count * part // threads + _add(team, 3 * part + 2 + stage, 1)
        if task < count * (part + 1) // threads:
            return task
        team[2][helped] += 1
    return -1


@helper
def end_first_stage(team: Team, done: int, count: int) -> None:
    """Wait for all `count` of its tasks, of which this thread has `done` some.

    All have been taken by now, so each is in the hands of a thread that is running.
    """
    total = _add(team, 0, done) + done
    while total < count:
        _give_way()  # To that thread, if there are too few cores.
        total = _add(team, 0, 0)


@register_jitable
def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@register_jitable
def scratch(count: int) -> HostArray:
    """Unset floats that start on a cache line.

    Numba frees an array after its last mention, whatever pointers into it exist. So take such
    pointers inside the task loop, never once before it.
    """
    memory = np.empty(count + 16, np.float32)
    return memory[-np.int64(memory.ctypes.data) % 64 // 4 :]
