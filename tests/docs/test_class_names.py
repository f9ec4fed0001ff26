"""A search for a class finds one."""

import ast
from collections import defaultdict

from tests.support.processes import ROOT

SOURCES = ("protos/stepgate_common", "worker", "debug_server", "client")


def shared_names(files):
    places = defaultdict(list)
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(file)
    return {name: files for name, files in places.items() if len(files) > 1}


def test_no_two_classes_share_a_name():
    assert shared_names(file for each in SOURCES for file in (ROOT / each).rglob("*.py")) == {}


def test_a_leading_underscore_makes_no_new_name(tmp_path):
    (file := tmp_path / "twice.py").write_text("class Plan: pass\nclass _Plan: pass\n")
    assert list(shared_names([file])) == ["Plan"]
