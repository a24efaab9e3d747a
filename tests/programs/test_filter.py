"""The seccomp filters of each architecture, run by a small BPF interpreter and held to the kernel's headers.

The lists of calls are written out here a second time, so that none is let through by a slip.
"""

import errno
import re
import struct
import sys
from pathlib import Path

import pytest

from dsh_sandbox.files.handles import FIRST_DESCRIPTOR
from dsh_sandbox.filter import copy_list, gate_filter, long_list, main_filter, numbers_on, short_list

ALLOW, ASK, TRAP, KILL, ERRNO = 0x7FFF0000, 0x7FC00000, 0x00030000, 0x80000000, 0x00050000
EPERM = ERRNO | errno.EPERM
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7, "i386": 0x40000003, "arm": 0x40000028}
HEADERS = {"x86_64": "**/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}
X32_BIT = 0x40000000
MAP_SHARED, MAP_PRIVATE, MAP_ANONYMOUS = 1, 2, 0x20

SHORT = """
    read write close select pselect6 mmap munmap mremap brk futex getpid getrandom gettimeofday clock_gettime
    clock_getres clock_nanosleep rt_sigreturn restart_syscall exit exit_group
"""
LONG = f"{SHORT} mprotect madvise gettid sched_yield eventfd2 epoll_create1 epoll_ctl epoll_wait epoll_pwait fcntl"

machines = pytest.mark.parametrize("machine", HEADERS)
lists = pytest.mark.parametrize("rules", [short_list, long_list])


def verdict(instructions, architecture, number, *arguments):
    data = struct.pack("<IIQ6Q", number, ARCHITECTURES[architecture], 0, *(*arguments, *[0] * 6)[:6])
    position, accumulator = 0, None
    while True:
        operation, if_true, if_not, operand = struct.unpack_from("=HBBI", instructions, 8 * position)
        position += 1
        match operation:
            case 0x20:
                (accumulator,) = struct.unpack_from("<I", data, operand)
            case 0x54:
                accumulator &= operand
            case 0x15:
                position += if_true if accumulator == operand else if_not
            case 0x45:
                position += if_true if accumulator & operand else if_not
            case _:
                assert operation == 0x06
                return operand


def judge(machine, rules, name):
    instructions = main_filter(machine, rules(), is_gated=False)
    return lambda *arguments: verdict(instructions, machine, numbers_on(machine)[name], *arguments)


def numbers_in_header(machine):
    header = next(Path("/usr/include").glob(HEADERS[machine]), None)
    if header is None:
        pytest.skip(f"the kernel headers for {machine} are not installed")
    return {
        name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", header.read_text())
    }


@machines
def test_the_calls_are_numbered_as_in_the_kernels_headers(machine):
    numbers = numbers_in_header(machine)
    numbers.setdefault("newfstatat", numbers.get("fstatat"))  # The generic header has it by both names, in two steps.
    assert numbers_on(machine) == {name: numbers[name] for name in numbers_on("x86_64") if name in numbers}
    assert long_list().keys() <= numbers_on("x86_64").keys()


@machines
@pytest.mark.parametrize(("rules", "names"), [(short_list, SHORT), (long_list, LONG)], ids=["short", "long"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_the_kernel_carries_out_only_the_listed_calls(machine, rules, names, is_gated):
    instructions = main_filter(machine, rules(), is_gated=is_gated)
    samples = [(0, 1, 0, MAP_PRIVATE | MAP_ANONYMOUS), (0,) * 6, (2**64 - 1,) * 6, (2**24,) * 6]
    allowed = {n for n in range(1024) if any(verdict(instructions, machine, n, *each) == ALLOW for each in samples)}
    numbers = numbers_on(machine)
    assert allowed == {numbers[name] for name in [*names.split(), *["clone"] * is_gated] if name in numbers}


@machines
def test_the_gate_is_asked_about_every_clone(machine):
    verdicts = {number: verdict(gate_filter(machine), machine, number) for number in range(1024)}
    assert verdicts == dict.fromkeys(range(1024), ALLOW) | {
        numbers_on(machine)[name]: ASK for name in ("clone", "prctl")
    }


@machines
def test_a_session_may_only_set_what_a_copy_does_not_inherit(machine):
    assert copy_list().keys() == {"prctl", "setitimer"}
    for name, allowed in (("prctl", 1), ("setitimer", 2)):  # PR_SET_PDEATHSIG and ITIMER_PROF.
        assert [n for n in range(100) if judge(machine, copy_list, name)(n) != EPERM] == [allowed]


@machines
@lists
def test_another_calling_convention_gets_nothing(machine, rules):
    instructions = main_filter(machine, rules(), is_gated=True)
    for architecture in ARCHITECTURES.keys() - {machine}:
        assert {verdict(instructions, architecture, number) for number in range(512)} == {KILL}
    assert {verdict(instructions, machine, X32_BIT | number) for number in range(600)} == {EPERM}


@machines
@lists
def test_a_futex_may_only_wait_and_wake_and_with_one_thread_not_for_ever(machine, rules):
    futex = judge(machine, rules, "futex")
    for operation in range(512):
        command = operation & 0x7F  # The rest says whether it is private, and on which clock.
        timed = ALLOW if command in (0, 1, 3, 4, 9, 10) else ERRNO | errno.ENOSYS
        assert {futex(0, operation, 0, timeout) for timeout in (8, 2**32)} == {timed}
        assert futex(0, operation, 0, 0) == (KILL if rules is short_list and command in (0, 9) else timed)


@machines
@lists
def test_no_memory_can_be_shared(machine, rules):
    mmap = judge(machine, rules, "mmap")
    assert mmap(0, 1, 3, MAP_PRIVATE | MAP_ANONYMOUS) == ALLOW
    assert ALLOW not in {mmap(0, 1, 3, flags | MAP_SHARED) for flags in range(256)}


@pytest.mark.skipif(sys.platform != "linux", reason="the handler is for Linux")
@machines
def test_the_handler_has_an_answer_for_every_call_that_is_trapped(machine):
    from dsh_sandbox.native.calls import table

    trapped = {
        name for name in numbers_on(machine) if TRAP in map(judge(machine, long_list, name), (0, FIRST_DESCRIPTOR))
    }
    assert trapped == table(1).keys() & numbers_on(machine).keys()
    assert TRAP not in {judge(machine, short_list, name)(FIRST_DESCRIPTOR) for name in numbers_on(machine)}


@machines
def test_a_question_about_one_threads_processors_never_reaches_the_handler(machine):
    """On Python 3.14 that would be a deadlock, in every thread that a package starts."""
    assert judge(machine, long_list, "sched_getaffinity")(1234) == ERRNO | errno.ENOSYS


@machines
def test_only_harmless_commands_and_advice_pass(machine):
    fcntl, madvise = (judge(machine, long_list, name) for name in ("fcntl", "madvise"))
    assert [command for command in range(1100) if fcntl(3, command) == ALLOW] == [1, 2, 3, 1030]
    assert [advice for advice in range(200) if madvise(0, 0, advice) == ALLOW] == [0, 1, 2, 3, 4, 8]
