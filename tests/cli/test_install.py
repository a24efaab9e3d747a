"""Installs the project as a user would. pip fetches the dependencies from the index that it is set up for."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.timeout(900)


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(project):
    succeed(sys.executable, "-m", "build", project)
    (wheel,) = (project / "dist").glob("*.whl")
    return shutil.move(wheel, project.parent)


def as_git_url(project):
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        succeed("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_a_fresh_install_runs_a_program_and_says_when_an_extra_is_missing(package, examples, write, tmp_path):
    project, environment = tmp_path / "project", tmp_path / "environment"
    for folder in ("src", "sandbox"):
        shutil.copytree(examples.parent / folder, project / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(examples.parent / file, project)
    succeed(sys.executable, "-m", "venv", "--without-pip", environment)
    succeed(sys.executable, "-m", "pip", "--python", environment, "install", "--no-compile", package(project))
    shutil.rmtree(project)

    command = environment / "bin" / "dsh-sched"
    write("number.txt", "21")
    program = write("p.py", "return int((await tools.read_file(path='number.txt'))['text']) * 2")
    assert json.loads(succeed(command, "run", program, "--json"))["results"][0]["value"]["result"] == 42

    done = run(command, "tools", "--config", write("dsh.toml", "mcp.any.command = 'true'"))
    assert (done.returncode, 'pip install ".[mcp]"' in done.stderr) == (2, True)
