import copy

import pytest
import torch
from helpers import small

from mmgvt.mm.engine.optimizer import merge_groups_in_each_step, with_this_implementation


@pytest.mark.parametrize('kind', [torch.optim.AdamW, torch.optim.SGD])
def test_merged_groups_take_few_calls_and_change_neither_the_weights_nor_the_saved_state(kind):
    networks, seen = [small(out_indices=0)], []
    networks.append(copy.deepcopy(networks[0]))
    optimisers = [
        kind([dict(params=[x], weight_decay=0.1 * (x.dim() > 1)) for x in network.parameters()], lr=0.01)
        for network in networks
    ]
    merge_groups_in_each_step(optimisers[1])
    optimisers[1].register_step_pre_hook(lambda optimiser, *_: seen.append(len(optimiser.param_groups)))
    for images in torch.randn(2, 1, 3, 16, 16):
        for network, optimiser in zip(networks, optimisers):
            network(images)[0].sin().sum().backward()
            optimiser.step()
            optimiser.param_groups[3]['lr'] = 0.5
    assert seen == [2, 3]
    assert all(map(torch.equal, *(network.parameters() for network in networks)))
    plain, merged = (optimiser.state_dict() for optimiser in optimisers)
    assert plain['param_groups'] == merged['param_groups']
    torch.testing.assert_close(plain['state'], merged['state'], rtol=0, atol=0)


@pytest.mark.parametrize('saved_fused', [None, True])
def test_a_state_resumes_in_the_other_implementation(saved_fused):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    first, second = (torch.optim.AdamW([weight], fused=fused) for fused in (saved_fused, not saved_fused))
    first.step()
    second.load_state_dict(with_this_implementation(first.state_dict(), second))
    second.step()
    assert second.param_groups[0]['fused'] == (not saved_fused) and second.state[weight]['step'] == 2
