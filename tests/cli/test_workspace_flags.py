"""What the command's file tools keep away from."""

import json

TOOLS = """
    import helper
    from dsh_sched import tool

    @tool
    def double(n: int) -> int:
        return helper.twice(n)
"""
ATTEMPTS = """
    def allowed(path, mode):
        try:
            with open(path, mode) as file:
                file.read() if mode == "r" else file.write("changed")
        except PermissionError:
            return ""
        return mode
    return {{path: allowed(path, "r") + allowed(path, "w") for path in {paths!r}}}
"""


def test_a_program_reaches_none_of_the_commands_own_files(dsh, write):
    write("dsh.toml", 'store = "runs.db"\nlog = "calls.jsonl"\n[workspace]\nhidden = ["...", "*.private", "!.env"]')
    write("tools.py", TOOLS)
    write("helper.py", "def twice(n): return 2 * n")
    write("servers.json", {"mcpServers": {}})
    for name in ("runs.db", ".env", ".netrc", "a.private", "notes.txt"):
        write(name, "")
    expected = {
        **dict.fromkeys(["dsh.toml", "tools.py", "servers.json", "runs.db", "calls.jsonl", ".netrc", "a.private"], ""),
        "helper.py": "r",
        ".env": "rw",
        "notes.txt": "rw",
    }
    flags = ["--config", "dsh.toml", "--tools", "tools.py", "--mcp-config", "servers.json", "--files", "--write"]
    done = dsh("run", write("try.py", ATTEMPTS.format(paths=list(expected))), "--json", *flags)
    assert json.loads(done.stdout)["results"][0]["value"]["result"] == expected


def test_a_bad_pattern_is_reported_at_its_key(dsh, write):
    done = dsh("tools", "--config", write("dsh.toml", '[workspace]\nread_only = ["../a"]'))
    assert "line 2" in done.stderr
    assert "read_only cannot have '../a'" in done.stderr


def test_serve_refuses_to_write_without_a_root(dsh):
    done = dsh("serve", "--write")
    assert (done.returncode, "--write needs --root" in done.stderr) == (2, True)
