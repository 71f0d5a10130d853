"""Runs a sampler with few rights and bounded memory: `confine.py PARENT TARGET MAX_BYTES PROGRAM ARGUMENT…`.

The sampler parses memory and files that the job controls. So it runs as the job's own user and with no
capability, unless the kernel then refuses it the job's memory. This script imports nothing of rankwatch.
"""

import ctypes
import os
import resource
import signal
import sys

MAX_OUTPUT_BYTES = 64 << 20

_CAP_DAC_READ_SEARCH, _CAP_KILL, _CAP_SETGID, _CAP_SETUID, _CAP_SYS_PTRACE = 2, 5, 6, 7, 19
# Changing user also needs CAP_KILL. Without it, the parent could not end a sampler of another user.
_TO_CHANGE_USER = 1 << _CAP_KILL | 1 << _CAP_SETGID | 1 << _CAP_SETUID
_CAPABILITY_VERSION = 0x20080522
_PR_SET_PDEATHSIG, _PR_SET_KEEPCAPS, _PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT = 1, 8, 38, 47
_PR_CAP_AMBIENT_RAISE = 2


def _prctl(option: int, first: int, second: int = 0) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0)))


def _capabilities() -> int:
    # Effective, permitted and inheritable: the low 32 bits of each, and then the high ones.
    sets = (ctypes.c_uint32 * 6)()
    ctypes.CDLL(None).capget((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), sets)
    return int(sets[1])


def _set_capabilities(effective: int, permitted: int) -> None:
    sets = (ctypes.c_uint32 * 6)(effective, permitted, permitted)
    if ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), sets):
        sys.exit("Error: its capabilities could not be dropped")


def _become_user_of(pid: str) -> None:
    with open(f"/proc/{pid}/status", errors="replace") as status:  # noqa: PTH123
        fields = {key: value.split() for key, _, value in (line.partition(":") for line in status)}
    _prctl(_PR_SET_KEEPCAPS, 1)
    try:
        os.setgroups(list(map(int, fields["Groups"])))
        os.setgid(int(fields["Gid"][1]))
        os.setuid(int(fields["Uid"][1]))
    except OSError:  # A user namespace may not map them.
        pass


def _drop_rights(pid: str) -> None:
    held = _capabilities()
    if held & _TO_CHANGE_USER == _TO_CHANGE_USER:
        _become_user_of(pid)
    spare = [each for each in (_CAP_DAC_READ_SEARCH, _CAP_SYS_PTRACE) if held >> each & 1]
    _set_capabilities(0, sum(1 << each for each in spare))
    # Yama refuses this, as does a job that has capabilities or has changed its user.
    try:
        for name in ("mem", "exe"):
            os.close(os.open(f"/proc/{pid}/{name}", os.O_RDONLY))
    except OSError:
        for each in spare:
            _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, each)
    else:
        _set_capabilities(0, 0)
    # Root would otherwise get all capabilities back from the next program.
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _main(parent: str, target: str, max_bytes: str, *command: str) -> None:
    limits = {
        resource.RLIMIT_DATA: int(max_bytes),
        resource.RLIMIT_FSIZE: MAX_OUTPUT_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        most_allowed = min(each for each in (most, *resource.getrlimit(kind)) if each >= 0)
        resource.setrlimit(kind, (most_allowed, most_allowed))
    # If memory runs out all the same, the kernel kills this before the agent or the job.
    with open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("1000")
    # Open the program now, because the job's user may not be allowed into its folder.
    program = os.open(command[0], os.O_RDONLY)
    _drop_rights(target)
    # Die with the thread that started this process. A change of user would undo this, so it comes last.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent):
        os.execve(program, command, os.environ)


if __name__ == "__main__":
    _main(*sys.argv[1:])
