"""One of two ranks on pretended GPUs. It compares DDP and SyncBatchNorm with one CPU that has the whole batch."""

import copy

import pytest
import torch
from torch import distributed, nn

distributed.init_process_group('nccl')
rank = distributed.get_rank()
torch.cuda.set_device(rank)
torch.manual_seed(0)
whole = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Tanh())
nn.init.normal_(whole[1].weight)
images, targets = torch.randn(5, 3, 2, 2), torch.randn(5, 4, 2, 2)
shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
wrapped = nn.parallel.DistributedDataParallel(shared, device_ids=[rank], broadcast_buffers=False)
part = (slice(0, 2), slice(2, 5))[rank]
for _ in range(2):  # DDP rebuilds its buckets after the first step
    (wrapped(images[part]) * targets[part].cuda()).sum().backward()
    (whole(images) * targets).sum().div(2).backward()  # DDP averages over the ranks

for found, wanted in zip(shared.parameters(), whole.parameters()):
    assert found.grad.device == torch.device('cuda', rank)
    torch.testing.assert_close(found.grad.cpu(), wanted.grad, atol=1e-4, rtol=1e-4)
for found, wanted in zip(shared.buffers(), whole.buffers()):
    torch.testing.assert_close(found.cpu(), wanted)
assert distributed.get_backend() == 'nccl'
words = [None, None]
distributed.all_gather_object(words, 'word' * (1 + 9 * rank))
assert words == ['word', 'word' * 10]
with pytest.raises(RuntimeError, match='device type cpu'):
    distributed.all_reduce(torch.ones(1))
with pytest.raises(RuntimeError, match='cuda:0 and cuda:1'):
    torch.ones(1, device='cuda:0') + torch.ones(1, device='cuda:1')
pinned = torch.utils.data.DataLoader(images, batch_size=5, num_workers=1, pin_memory=True)
assert torch.equal(next(iter(pinned)).cuda().cpu(), images)
distributed.barrier()
print(f'Rank {rank} agrees with the CPU')
