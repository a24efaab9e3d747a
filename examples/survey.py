# A program for `dsh-sched run`: it reads every Python module below --root, and reports in a few lines.
# ruff: noqa: F704, F821
import asyncio
import re

found = await tools.glob(pattern="**/*.py")
modules = await asyncio.gather(*(tools.read_file(path=path) for path in found["paths"]))
coroutines = {module["path"]: len(re.findall(r"^\s*async def ", module["text"], re.M)) for module in modules}

print(f"{len(modules)} modules, {sum(module['total_lines'] for module in modules):,} lines")
print(f"{sum(coroutines.values())} coroutine functions, most of them in:")
for path in sorted(coroutines, key=coroutines.get, reverse=True)[:3]:
    print(f"  {path}: {coroutines[path]}")
