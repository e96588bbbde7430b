"""The seam: what fusions are told, how they are chosen, and how `explain` reports it."""

import doctest
import re
import sys

import pytest
import reference
import torch
import torch.nn.functional as F
from helpers import BLOCKS, ROOT, SMALL, assert_close, small, taking, with_gradients
from torch import nn

import mmgvt
from mmgvt.fusion import parts, plan
from mmgvt.fusion.base import Fusion
from mmgvt.fusion.slotwise import SlotwiseFusion
from mmgvt.layers.gate import GATE_OFFSET
from mmgvt.ops import BackendError
from mmgvt.ops.cpu import library
from mmgvt.ops.parameters import Norm

IMAGES = torch.randn(2, 3, 40, 36)


class FromTheDescription(Fusion):
    """Computes any block by brute force from its typed parts, and calls a module only where the slot is opaque."""

    name = 'from the description'

    def __init__(self):
        self.kinds, self.modes = set(), []

    def mode_unsupported_reason(self, mode):
        return None

    def block_unsupported_reason(self, block, mode):
        return None

    def slot(self, part, x, groups):
        """On (B, H, W, C)."""
        self.kinds.add(type(part))
        if isinstance(part, parts.Opaque):
            return part.module(x.unflatten(3, (groups, -1))).flatten(3)
        compute = getattr(self, type(part).__name__)
        return torch.cat([compute(part, chunk, (group, groups)) for group, chunk in enumerate(x.chunk(groups, 3))], 3)

    def Norm(self, norm, x, group):
        weight, bias = (None if p is None else p.chunk(group[1])[group[0]] for p in (norm.weight, norm.bias))
        return F.layer_norm(x, x.shape[3:], weight, bias, norm.eps)

    def FeedForward(self, ffn, x, group):
        hidden = reference.linear(ffn.fc1, x, *group)
        if ffn.activation.is_gelu:
            return reference.linear(ffn.fc2, F.gelu(hidden), *group)
        scale, bias = (values[group[0]] for values in ffn.activation[:2])
        return reference.linear(ffn.fc2, scale * hidden.relu() ** 2 + bias, *group)

    def NeighborhoodMixer(self, mixer, x, group):
        q, k, v = reference.linear(mixer.qkv, x, *group).unflatten(3, (3, mixer.heads, -1)).unbind(3)
        table = mixer.table.chunk(group[1])[group[0]]
        mixed = reference.neighborhood_attention(q, k, v, mixer.kernel_size, mixer.dilation, table)
        return reference.linear(mixer.proj, mixed.flatten(3), *group)

    def WindowMixer(self, mixer, x, group):
        q, k, v = reference.linear(mixer.qkv, reference.padded(x, mixer.window), *group).chunk(3, 3)
        table = mixer.table.chunk(group[1], 1)[group[0]]
        mixed = reference.window_attention(q, k, v, mixer.heads, mixer.window, mixer.shift, table)
        return reference.linear(mixer.proj, mixed, *group)[:, : x.shape[1], : x.shape[2]]

    def DenseMixer(self, mixer, x, group):
        cells = [min(length, mixer.grid or length) for length in x.shape[1:3]]
        pooled = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), cells).flatten(2).mT
        k, v = reference.linear(mixer.kv, pooled, *group).chunk(2, -1)
        mixed = reference.attention(reference.linear(mixer.q, x.flatten(1, 2), *group), k, v, mixer.heads)
        return reference.linear(mixer.proj, mixed, *group).reshape(x.shape)

    def add(self, half, x, branch, mask):
        shortcut, layer, mask = (
            1 if factor is None else factor for factor in (half.shortcut_scale, half.layer_scale, mask)
        )
        return shortcut * x + layer * mask * branch

    def run(self, blocks, masks, x, mode):
        self.modes.append(mode)
        for (half, second, gate, _, _), mask in zip(blocks, masks):
            x = x if half.position is None else x + half.position.module(x)
            normed, local = self.slot(half.norm, x, half.groups), half.groups - half.global_groups
            local_part, global_part = normed.tensor_split([x.shape[3] // half.groups * local], 3)
            mixed = (
                self.slot(half.local_mixer, local_part, local),
                self.slot(half.global_mixer, global_part, half.global_groups),
            )
            x = self.add(half, x, torch.cat(mixed, 3), mask.mixer)
            x = self.add(
                second, x, self.slot(second.ffn, self.slot(second.norm, x, second.groups), second.groups), mask.ffn
            )
            x = x * torch.sigmoid(F.linear(x.mean((1, 2)), gate.weight, gate.bias) + GATE_OFFSET)[:, None, None]
        return x


@pytest.mark.parametrize(
    ('block', 'local_mixer'),
    zip(BLOCKS, (parts.NeighborhoodMixer, parts.WindowMixer, parts.Opaque, parts.Opaque, parts.Opaque)),
)
@pytest.mark.parametrize('with_cp', [False, True])
def test_a_fusion_can_train_any_block_with_drop_path_from_the_description_alone(
    monkeypatch, block, local_mixer, with_cp
):
    fusion, arch = FromTheDescription(), dict(SMALL, layer_scale=0.7)
    monkeypatch.setattr(plan, 'FUSIONS', (fusion,))
    network = small(arch=arch, block=block, drop_path_rate=0.6, global_grid=4, with_cp=with_cp, norm_eval=True)
    results = []
    for backend in 'torch', 'auto':
        torch.manual_seed(0)
        network.train().set_backend(backend)
        with taking('modules' if backend == 'torch' else fusion.name):
            results.append(with_gradients(lambda: network(IMAGES), network.parameters()))
    assert_close(*results, 1e-3)
    assert {local_mixer, parts.DenseMixer, Norm} <= fusion.kinds


class NoStepOverridden(SlotwiseFusion):
    name = 'slot by slot'

    def mode_unsupported_reason(self, mode):
        return None

    def block_unsupported_reason(self, block, mode):
        return None


@pytest.mark.parametrize('block', BLOCKS)
@pytest.mark.parametrize('settings', [{}, dict(global_groups=0, rescale=False), dict(group_ffn=False)], ids=str)
def test_the_slotwise_fusion_restates_the_blocks_forward_exactly(monkeypatch, block, settings):
    fusion, results = NoStepOverridden(), []
    network = small(block=block, layer_scale=0.7, drop_path_rate=0.6, **settings).train()
    for fusions, path in ((), 'modules'), ((fusion,), fusion.name):
        monkeypatch.setattr(plan, 'FUSIONS', fusions)
        torch.manual_seed(0)
        with taking(path):
            results.append(with_gradients(lambda: network(IMAGES), network.parameters()))
    assert_close(*results, 1e-6)


def test_a_fusion_is_told_the_precision(monkeypatch):
    fusion = FromTheDescription()
    monkeypatch.setattr(plan, 'FUSIONS', (fusion,))
    monkeypatch.setattr(library, 'MISSING', 'no compiler')  # or a processor without bfloat16 would stay in float32
    with torch.autocast('cpu', torch.bfloat16), torch.no_grad():
        small(out_indices=0)(IMAGES)
    (mode,) = fusion.modes  # both blocks in one call
    assert (mode.dtype, mode.compute_dtype, mode.gradients) == (torch.float32, torch.bfloat16, False)


def test_explain_gives_each_blocks_path_and_the_reasons(monkeypatch):
    network = small(arch=dict(SMALL, depths=(4, 1, 1, 1)), out_indices=(0, 1))
    network.stages[0].blocks[2].local_mixer.qkv.register_forward_hook(lambda *_: None)
    network.stages[1].blocks[0].ffn.act = nn.ReLU()
    with torch.no_grad():
        report = mmgvt.explain(nn.ModuleDict(dict(backbone=network)), IMAGES)
    whole = 'cpu fused blocks'
    assert report.block_paths() == [[whole, whole, 'cpu fused halves', whole], ['modules']]
    for line in 'blocks 0, 1, 3: cpu fused blocks', 'local_mixer.qkv has a hook', 'ffn.act is of class ReLU':
        assert line in str(report)
    assert 'not cpu fused halves: gradients are being recorded' in str(mmgvt.explain(network, IMAGES))
    monkeypatch.setattr(library.current(), 'bfloat16_level', library.NO_BFLOAT16)
    with torch.autocast('cpu', torch.bfloat16):
        assert 'precision: float32\n    not autocast: on this processor' in str(mmgvt.explain(network, IMAGES))
    with pytest.raises(ValueError, match='no GVT'):
        mmgvt.explain(nn.ReLU(), IMAGES)


def test_explain_changes_nothing():
    network = small(block='stvit', drop_path_rate=0.5, with_cp=True).train()
    state, random = {key: value.clone() for key, value in network.state_dict().items()}, torch.get_rng_state()
    assert list(map(len, mmgvt.explain(network, IMAGES).block_paths())) == list(SMALL['depths'])
    assert torch.equal(random, torch.get_rng_state()) and network.training
    assert all(torch.equal(value, state[key]) for key, value in network.state_dict().items())


@torch.no_grad()
def test_set_backend_reaches_every_layer_or_none():
    network = small()
    with taking('modules', never=['cpu', 'cpu fused blocks', 'merged convolutions']):
        network.set_backend('torch')(IMAGES)
    for name, error in ('natten', BackendError), ('cuda', ValueError):
        with pytest.raises(error, match='backend'):
            network.set_backend(name)
    assert {module.backend for module in network.modules() if hasattr(module, 'backend')} == {'torch'}


@pytest.mark.parametrize('module', ['mmgvt.network.gvt', 'mmgvt.network.explain'])
def test_the_examples_in_docstrings(module):
    result = doctest.testmod(sys.modules[module])
    assert result.attempted and not result.failed


def test_the_example_in_the_docs(capsys):
    page = (ROOT / 'docs/architecture.md').read_text()
    code, printed = re.search(r'### Which path runs.*?```python\n(.*?)```\n\n```\n(.*?)```', page, re.S).groups()
    exec(code, dict(mmgvt=mmgvt, torch=torch))
    assert capsys.readouterr().out == printed
