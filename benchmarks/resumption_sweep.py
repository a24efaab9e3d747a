"""Cut a run with waits, expiry and sub-agents at every step: ``python -m benchmarks.resumption_sweep``."""

import logging

from tests.testing.waits_scenario import FAULTS, waits_and_sub_agents

from dsh_sched.testing import check_resumption


def main() -> None:
    logging.getLogger("dsh_sched").disabled = True  # One deployment's policy fails on purpose.
    for backend in ("trio", "asyncio"):
        for seed, fault in enumerate(FAULTS):
            report = check_resumption(waits_and_sub_agents(fault), backend=backend, seed=seed, orders=1)
            print(f"{backend}, then a deployment with the fault {fault!r}: {report.runs} cuts go on", flush=True)


if __name__ == "__main__":
    main()
