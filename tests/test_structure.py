"""Two rules of the source's layout that no linter checks."""

import graphlib
import re
from collections import Counter

import pytest


def test_no_module_imports_itself_by_way_of_others_even_for_types():
    graph = pytest.importorskip("grimp").build_graph("dlk", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 100


def test_no_two_classes_share_a_name(repository):
    texts = (file.read_text("utf-8") for file in (repository / "dlk").rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class (\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []
