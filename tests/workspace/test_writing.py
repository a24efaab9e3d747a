import errno
import os
import stat
import struct

import pytest

BOM = b"\xef\xbb\xbf"


async def test_a_new_file_gets_its_folders_and_the_usual_mode(root, call, make):
    make({"usual": ""})
    result = await call("write_file", path="a/b/f", content="é\r\n\n")
    assert result.value == {"path": "a/b/f", "bytes": 5, "created": True}
    assert (root / "a/b/f").read_bytes() == "é\r\n\n".encode()
    assert (root / "a/b/f").stat().st_mode == (root / "usual").stat().st_mode


@pytest.mark.parametrize(
    ("name", "arguments"), [("write_file", {"content": "x\ny\nc\n"}), ("edit_file", {"old": "a\nb", "new": "x\ny"})]
)
async def test_a_change_keeps_mode_bom_line_endings_and_links(root, call, make, name, arguments):
    make({"f": BOM + b"a\r\nb\r\nc\r\n"})
    (root / "f").chmod(0o751)
    (root / "link").symlink_to("f")
    with open(root / "f", "rb") as earlier_reader:
        await call(name, path="link", **arguments)
        assert earlier_reader.read() == BOM + b"a\r\nb\r\nc\r\n"
    assert (root / "f").read_bytes() == BOM + b"x\r\ny\r\nc\r\n"
    assert stat.S_IMODE((root / "f").stat().st_mode) == 0o751
    assert (root / "link").is_symlink()
    assert sorted(os.listdir(root)) == ["f", "link"]


@pytest.mark.parametrize("data", [b"", b"a", b"a\rb\r", b"a\r\nb\nc", BOM + b"a\r\n\r\n", b"a\r\r\n"])
async def test_writing_back_what_was_read_changes_no_byte(root, call, make, data):
    make({"f": data})
    result = await call("write_file", path="f", content=(await call("read_file", path="f")).value["text"])
    assert result.value["created"] is False
    assert (root / "f").read_bytes() == data


@pytest.mark.parametrize(
    ("before", "old", "new", "after", "count"),
    [
        (b"a b a", "a", "aa", b"aa b aa", 2),
        (b"a\r\nb\r\n", "a", "a\nx", b"a\r\nx\r\nb\r\n", 1),
        (b"a\r\nb\r\n", "a\r\nb", "", b"\r\n", 1),
        (b"a\r\nb a\nb", "a\nb", "x\ny", b"x\r\ny x\ny", 2),
        (b"a\r\nb\nc", "a\r\nb\nc", "x", b"x", 1),
        (b"a.*\\1", ".*", "\\1", b"a\\1\\1", 1),
    ],
)
async def test_an_edit_changes_only_what_it_names(root, call, make, before, old, new, after, count):
    make({"f": before})
    result = await call("edit_file", path="f", old=old, new=new, replace_all=count > 1)
    assert result.value == {"path": "f", "replacements": count}
    assert (root / "f").read_bytes() == after


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        ("edit_file", {"old": "z", "new": "x"}, "NO_MATCH"),
        ("edit_file", {"old": "b", "new": "x"}, "AMBIGUOUS_MATCH"),
        ("edit_file", {"old": "aa", "new": "x"}, "AMBIGUOUS_MATCH"),
        ("edit_file", {"old": "", "new": "x"}, "INVALID_ARGS"),
        ("edit_file", {"old": "aaa", "new": "\0"}, "INVALID_ARGS"),
        ("edit_file", {"old": "b", "new": "x" * 10**6, "replace_all": True}, "TOO_LARGE"),
        ("write_file", {"content": "\ud800"}, "INVALID_ARGS"),
    ],
)
async def test_a_refused_change_loses_nothing(root, call, make, name, arguments, code):
    text = "aaa" + "b" * 10**5
    make({"f": text})
    assert (await call(name, path="f", **arguments)).error.info.code == code
    assert (root / "f").read_text() == text


@pytest.mark.parametrize(
    ("text", "old", "said"),
    [
        ("fig 12\xa0EUR", "fig 12 EUR", "at line 3, but line 3, column 7 has '\\xa0' (U+00A0 NO-BREAK SPACE) where"),
        ("a\xa0b", "a b", "line 3, column 2 has '\\xa0'"),
        ("say(\u201chello\u201d)", 'say("hello")', "U+201C LEFT DOUBLE QUOTATION MARK) where old has '\"'"),
        ("pass\u200bword = 1", "password = 1", "column 5 has '\\u200b' (U+200B ZERO WIDTH SPACE)"),
        ("cafe\u0301 noir", "caf\xe9 noir", "where old has '\xe9' (U+00E9"),
        ("v\u0430lue = 1", "value = 1", "U+0430 CYRILLIC SMALL LETTER A"),
        ("if x:\n\t\treturn y", "if x:\n        return y", "at line 3, but line 4, column 1 has '\\t' (U+0009 TAB)"),
        ("go()  \r\nstop()\r\n", "go()\nstop()", "line 3, column 5 has ' ' (U+0020 SPACE) where old has '\\n'"),
        ("TIMEOUT = 5", "timeout = 5", "column 1 has 'T'"),
        ("last line", "last line\n", "at line 3, but the file ends where old has '\\n'"),
        ("x", "#!\nheader one\n", "at line 1, but the file starts where old has '\\n'"),
        ("a\r\nb\nc", "a\nb\nc", "it mixes LF and CRLF"),
        ("something", "quite unlike the header", "copy the text exactly"),
        ("total cost\nunit price\n" * 900 + "total\u202fprice", "total price", "line 1803, column 6 has '\\u202f'"),
        ("x = 1\n" * 3000 + "y\u20131", "x = 1\n" * 3000 + "y-1", "line 3003, column 2 has '\u2013' (U+2013 EN DASH)"),
    ],
    ids=lambda value: ascii(value[:12]),
)
async def test_a_near_miss_is_refused_with_its_line_and_the_character_that_differs(root, call, make, text, old, said):
    data = BOM + f"header one\n\n{text}".encode()
    make({"f": data})
    result = await call("edit_file", path="f", old=old, new="x")
    assert result.error.info.code == "NO_MATCH"
    assert said in result.text
    assert (root / "f").read_bytes() == data


async def test_a_full_disk_leaves_the_file_and_no_draft(root, call, make, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    make({"f": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in (await call("write_file", path="f", content="new")).text
    assert {path.name: path.read_text() for path in root.iterdir()} == {"f": "old"}


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("locked", "ACCESS_DENIED"),
        ("pipe", "NOT_A_FILE"),
        ("a", "NOT_A_FILE"),
        ("new/", "NOT_A_FILE"),
        ("", "NOT_A_FILE"),
    ],
)
async def test_only_a_writable_regular_file_is_replaced(root, call, make, path, code):
    make({"locked": "old", "a/f": ""})
    (root / "locked").chmod(0o444)
    os.mkfifo(root / "pipe")
    before = {path: path.stat().st_ino for path in root.iterdir()}
    assert (await call("write_file", path=path, content="new")).error.info.code == code
    assert {path: path.stat().st_ino for path in root.iterdir()} == before


def acl(*entries):
    """Linux's form of an ACL: a version, and the tag, rights and id of each entry."""
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


# The owner and user 1234 may read and write. The mask lets them, and shows as the group's bits; the group may not.
SHARED_WITH_ONE = acl((0x01, 6, -1), (0x02, 6, 1234), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1))


@pytest.mark.parametrize("holder", ["file", "folder"])
@pytest.mark.parametrize(
    ("name", "arguments"), [("write_file", {"content": "new"}), ("edit_file", {"old": "old", "new": "new"})]
)
async def test_a_change_keeps_the_acl_and_attributes_and_gains_none(root, call, make, holder, name, arguments):
    def rights():
        return (root / "f").stat().st_mode, {each: os.getxattr(root / "f", each) for each in os.listxattr(root / "f")}

    make({"f": "old"})
    try:
        os.setxattr(root / "f", "user.origin", b"here")
        if holder == "file":
            os.setxattr(root / "f", "system.posix_acl_access", SHARED_WITH_ONE)
        else:
            os.setxattr(root, "system.posix_acl_default", SHARED_WITH_ONE)
    except (AttributeError, OSError):
        pytest.skip("this file system has no ACLs")
    before = rights()
    await call(name, path="f", **arguments)
    assert ((root / "f").read_text(), rights()) == ("new", before)


async def test_an_edit_of_nothing_but_line_endings_changes_them(root, call, make):
    make({"f": "#!/bin/sh\r\necho hi\r\n"})
    assert not (await call("edit_file", path="f", old="\r\n", new="\n", replace_all=True)).is_error
    assert (root / "f").read_bytes() == b"#!/bin/sh\necho hi\n"
    assert not (await call("edit_file", path="f", old="\n", new="\r\n", replace_all=True)).is_error
    assert (root / "f").read_bytes() == b"#!/bin/sh\r\necho hi\r\n"
