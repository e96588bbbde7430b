"""The model knows nothing of speed. import-linter, in `make lint`, checks the direction of imports."""

import ast
import re

import pytest
from helpers import ROOT

from mmgvt.ops import BACKENDS

PACKAGE = ROOT / 'mmgvt'
MODEL = [path.relative_to(PACKAGE) for part in ('layers', 'blocks') for path in sorted((PACKAGE / part).glob('*.py'))]


@pytest.mark.parametrize('path', MODEL, ids=str)
def test_no_layer_or_block_names_a_backend_except_to_pass_it_on(path):
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not (node.module or '').startswith('ops.')  # no kernel, and no dispatch
        if isinstance(node, (ast.If, ast.IfExp, ast.Compare, ast.BoolOp)):
            condition = ast.dump(getattr(node, 'test', node))
            assert not re.search("'(backend|is_grad_enabled|is_tracing|is_compiling|is_cpu)'", condition)
        if isinstance(node, ast.Constant) and path.name != 'backend.py':  # which holds the default
            assert node.value not in set(BACKENDS) - {'cpu'}  # which names a device too
