"""Owns one job's processes, and outlives the server. Standard library only; run as a script with the attempt's folder.

The folder is the whole interface. `started` is created once, so a repeated launch starts nothing. `lock` is held for
as long as the job lives. `cancel` asks for an end. `exit.json` appears when every process of the job has ended.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

GRACE_SECONDS = 5
UNKILLABLE_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36


def write_once(path: str, content: bytes) -> bool:
    """The file appears whole and survives a power cut. False if it was there already."""
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
    return True


def process_space() -> str:
    """Process ids mean the same wherever and whenever this does. Empty on systems without /proc."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def members(session: int) -> set[int]:
    """The live processes of a session and all their descendants, but for this process."""
    children: dict[int, list[int]] = {}
    waiting = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if process_space() else [])):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            state, parent, _, its_session = stat.read().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                children.setdefault(int(parent), []).append(pid)
                waiting += [pid] if int(its_session) == session else []
    found = set()
    while waiting:
        found.add(pid := waiting.pop())
        waiting += children.pop(pid, [])
    return found - {os.getpid()}


def send(number: int, *targets: int) -> None:
    """A negative target is a process group."""
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)


def _reap(process: subprocess.Popen[bytes]) -> bool:
    """Collect the job and the orphans that this process adopted. True while any of them lives."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == process.pid:
                process.returncode = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _end_tree(process: subprocess.Popen[bytes]) -> None:
    def signal_all(number: int) -> None:
        send(number, *(members(os.getsid(0)) or [-process.pid]))

    began = time.monotonic()
    if _reap(process):
        signal_all(signal.SIGTERM)
        signal_all(signal.SIGCONT)
    while _reap(process) and (process.returncode is None or time.monotonic() - began < UNKILLABLE_SECONDS):
        if time.monotonic() - began > GRACE_SECONDS:
            signal_all(signal.SIGKILL)
        time.sleep(0.02)
    if not process_space():
        signal_all(signal.SIGKILL)


def supervise(
    command: list[str], directory: str, timeout: float | None, lock: int, interruption: Callable[[], str]
) -> tuple[int | None, str]:
    if sys.platform == "linux":
        # Processes that detach from the job become children of this one, and so can still be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        # The job inherits the lock, so it still shows as running if this process is killed.
        process = subprocess.Popen(command, cwd=directory, pass_fds=[lock], process_group=0)
    except OSError as error:
        return None, f"Cannot run {command[0]!r} in {directory}: {error.strerror}."
    with contextlib.suppress(OSError), open("group", "w") as group:
        group.write(str(process.pid))
    deadline = time.monotonic() + (timeout or float("inf"))
    problem = ""
    while not problem and _reap(process) and process.returncode is None and not os.path.exists("cancel"):
        time.sleep(0.02)
        problem = f"It ran past its timeout of {timeout:g} s." if time.monotonic() > deadline else interruption()
    _end_tree(process)
    return process.returncode, problem


def main(folder: str) -> None:
    spec, parent = json.load(sys.stdin), os.getppid()
    os.chdir(folder)
    lock = os.open("lock", os.O_CREAT | os.O_WRONLY, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    claim = {"urls": spec["urls"], "space": process_space(), "session": os.getsid(0), "folder": os.getcwd()}
    if not write_once("started", json.dumps(claim).encode()) or (spec["detached"] and os.fork()):
        return
    # Queue workers ignore SIGINT, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

    def interruption() -> str:
        orphaned = not spec["detached"] and os.getppid() != parent
        return "Its machine or its cluster told it to end." if signals or orphaned else ""

    code, problem = None, ""
    if not os.path.exists("cancel"):
        code, problem = supervise(spec["command"], spec["directory"], spec["timeout"], lock, interruption)
    ending = json.dumps({"code": code, "problem": problem, "at": time.time()}).encode()
    while True:
        try:
            write_once("exit.json", ending)
            return
        except FileNotFoundError:
            return
        except OSError:
            # The disk is full. The lock is still held, so the job shows as running until there is room.
            time.sleep(1)


if __name__ == "__main__":
    main(sys.argv[1])
