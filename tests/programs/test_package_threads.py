"""A package's threads use files in another order each time, and a session that used them is rebuilt all the same."""

from dsh_sched import SandboxConfig, open_runtime
from dsh_sched.workspace import workspace_tools
from programs.bench import linux_only, program
from programs.comparison import fill

pytestmark = linux_only

# Each leaves the number of rows that it has read. Those of sales.csv are written to folders that several threads make.
PROGRAMS = [
    "rows = len(duckdb.sql(\"from read_csv('logs/*.log*', delim=' ', header=false, all_varchar=true)\").fetchall())",
    "pl.read_csv('sales.csv').write_parquet('d', partition_by=['region', 'item'])\n"
    "rows = pl.scan_parquet('d').collect().height",
    "duckdb.sql(\"copy (from 'sales.csv') to d (format csv, partition_by (region, item))\")\n"
    "rows = len(duckdb.sql(\"from 'd/**/*.csv'\").fetchall())",
]


async def test_a_session_is_rebuilt_whichever_thread_comes_first(tmp_path):
    config = SandboxConfig(preload=["duckdb", "polars"], max_sessions=1)
    async with open_runtime(mode="ptc", sandbox=config) as runtime:
        for number, source in enumerate(PROGRAMS * 2):
            root = tmp_path / str(number)
            fill(root)
            rows = 3 if "logs" in source else len((root / "sales.csv").read_text().splitlines()) - 1
            with runtime.agent("user", session=True) as agent, runtime.agent("usurper", session=True) as other:
                for definition in workspace_tools(root, write=True, files=True):
                    agent.register(definition)
                first = await agent.execute(program(f"import duckdb, polars as pl\n{source}"))
                assert not first.is_error, first.text
                await other.execute(program("pass"))  # It takes the only process.
                rebuilt = await agent.execute(program("return rows"))
                assert rebuilt.text == str(rows)
                assert rebuilt.meta["replayCpuMs"] > 0
