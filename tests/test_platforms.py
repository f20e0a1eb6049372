"""The tests install and collect on Windows."""

import ast
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.distributed.launching import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_the_tests_need_deepspeed_except_on_windows(platform):
    wanted = map(Requirement, PROJECT["optional-dependencies"]["test"])
    needed = [one for one in wanted if not one.marker or one.marker.evaluate({"sys_platform": platform})]
    assert any("deepspeed" in str(one) for one in needed) == (platform != "win32")


def test_no_module_imports_at_its_top_what_windows_lacks():
    lacking = {"deepspeed", "fcntl", "grp", "pty", "pwd", "resource", "termios"}
    for path in (
        path for folder in ("hf_multiloss", "recipes", "tests") for path in (ROOT / folder).rglob("*.py")
    ):
        body = ast.parse(path.read_bytes()).body
        names = [one.name for node in body if isinstance(node, ast.Import) for one in node.names]
        names += [node.module for node in body if isinstance(node, ast.ImportFrom)]
        assert (path.name in ("data.py", "bulk.py") and path.parent.name == "benchmarks") or not lacking & {
            name.partition(".")[0] for name in names
        }, path
