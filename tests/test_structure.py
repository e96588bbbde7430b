"""The package's shape: imports run one way, and the model knows nothing of speed."""

import ast
import re

import pytest
from helpers import ROOT

from mmgvt.ops import BACKENDS

PACKAGE = ROOT / 'mmgvt'
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob('*.py'))}
# Each part may import only those before it.
ORDER = [
    'version',
    'errors',
    'arguments',
    'packages',
    'remedies',
    'chatter',
    'cards',
    'progress',
    'files',
    'sharing',
    'checkpoint_meta',
    'runs',
    'data',
    'results',
    'report',
    'ops',
    'layers',
    'blocks',
]
ORDER += ['fusion', 'network', 'weights', 'onnx_export', 'analysis', 'timm_models', 'mm', 'pretrain', 'api', 'cli']
ORDER += ['__init__', '__main__']
OPENMMLAB = {'mmengine', 'mmcv', 'mmdet', 'mmseg', 'mmpretrain'}


def part_of(path):
    return path.parts[0].replace('.py', '')


def imports(path):
    """The dotted name of everything that a file imports, even inside a function."""
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name.split('.') for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ['mmgvt', *path.parts][: -node.level] if node.level else []
            yield from ([*base, *filter(None, (node.module or '').split('.')), alias.name] for alias in node.names)


def test_imports_run_one_way():
    assert {part_of(path) for path in SOURCES} == set(ORDER)
    upward = [
        (str(path), '.'.join(name))
        for path in SOURCES
        for name in imports(path)
        if name[0] == 'mmgvt' and ORDER.index(name[1]) > ORDER.index(part_of(path))
    ]
    assert upward == []


def test_the_network_its_weights_and_data_reading_import_no_openmmlab():
    needing = {part_of(path) for path in SOURCES if OPENMMLAB & {name[0] for name in imports(path)}}
    assert needing == {'analysis', 'mm', 'pretrain', 'api', 'cli'}  # the benchmark times mmdet's Swin if it is there


@pytest.mark.parametrize('path', [path for path in SOURCES if part_of(path) in ('layers', 'blocks')], ids=str)
def test_no_layer_or_block_names_a_backend_except_to_pass_it_on(path):
    assert all(name[1:] == ['ops'] for name in imports(path) if name[:2] == ['mmgvt', 'ops'])  # no kernel, no dispatch
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, (ast.If, ast.IfExp, ast.Compare, ast.BoolOp)):
            condition = ast.dump(getattr(node, 'test', node))
            assert not re.search("'(backend|is_grad_enabled|is_tracing|is_compiling|is_cpu)'", condition)
        if isinstance(node, ast.Constant) and path.name != 'backend.py':  # which holds the default
            assert node.value not in set(BACKENDS) - {'cpu'}  # which names a device too


def test_every_public_definition_has_a_docstring():
    def undocumented(owner):
        for node in owner.body:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and not node.name.startswith('_'):
                yield from [] if ast.get_docstring(node) else [node.name]
                yield from (f'{node.name}.{name}' for name in undocumented(node) if isinstance(node, ast.ClassDef))

    assert [f'{path}: {name}' for path, tree in SOURCES.items() for name in undocumented(tree)] == []
