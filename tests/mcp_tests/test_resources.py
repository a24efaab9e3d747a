"""``serve`` links the files that a program has written, and the client can fetch those and no others."""

import base64

import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client

import warm

CODE = """\
open('a b.csv', 'w').write('n\\n1\\n')
open('kept.txt', 'a').write(' more')
open('p.png', 'wb').write(bytes(range(256)));
"""


@pytest.mark.parametrize("is_denied", [False, True])
async def test_a_result_links_its_files_which_are_read_under_policy(tmp_path, is_denied):
    (tmp_path / "dsh.toml").write_text('[permissions]\ndeny = ["read_file"]\n' * is_denied)
    (tmp_path / "root").mkdir()
    for name in ("kept.txt", "other.txt"):
        (tmp_path / "root" / name).write_text("some")
    flags = ["--root", "root", "--write", "--files", "--config", "dsh.toml"]
    python, *arguments = [*warm.dsh_sched(warm.MCP), "serve", *flags]
    command = StdioServerParameters(command=python, args=arguments, cwd=tmp_path)
    async with Client(stdio_client(command, errlog=None)) as client:
        result = await client.call_tool("run_code", {"code": CODE})
        links = {block.name: block for block in result.content if block.type == "resource_link"}
        assert [(name, link.mime_type) for name, link in links.items()] == [
            ("a b.csv", "text/csv"),
            ("p.png", "image/png"),
            ("kept.txt", "text/plain"),
        ]
        if is_denied:
            with pytest.raises(MCPError, match="deny tool 'read_file'"):
                await client.read_resource(links["kept.txt"].uri)
            return
        table, picture, kept = [(await client.read_resource(link.uri)).contents[0] for link in links.values()]
        assert (table.text, base64.b64decode(picture.blob)) == ("n\n1\n", bytes(range(256)))
        assert kept.text == "some more"
        with pytest.raises(MCPError, match="no result has linked"):
            await client.read_resource("workspace:///other.txt")
        await client.call_tool("run_code", {"code": "import os\nos.remove('p.png')"})
        assert [each.name for each in (await client.list_resources()).resources] == ["a b.csv", "kept.txt"]
