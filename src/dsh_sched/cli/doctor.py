"""``dsh-sched doctor``: which layers of the sandbox hold on this machine."""

import argparse
import platform
from typing import Any

import trio

from dsh_sched import check_sandbox

from .config import Config, read_config
from .escaping import escape


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="test which layers of the sandbox hold here",
        description="Run programs that try what a program must not, and report what stopped them.",
    )
    parser.add_argument("--config", metavar="dsh.toml", help="test the sandbox that this file sets up")
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    sandbox = (read_config(args.config) if args.config else Config()).sandbox
    print(
        f"Python {platform.python_version()}, {platform.system()} {platform.release()}, {platform.machine()}, "
        f'confinement "{sandbox.confinement}"'
    )
    checks = trio.run(check_sandbox, sandbox)
    for check in checks:
        verdict = "ok" if check.holds else "FAILED" if check.required else "absent"
        print(f"  {verdict:<7}{check.name}{escape(f' ({check.detail})') if check.detail else ''}")
    if all(check.holds for check in checks if check.required):
        print("Programs are confined.")
        return 0
    print("Programs are not confined: run only code that you trust." if checks[0].holds else "Programs cannot run.")
    return 1
