"""The operators in eager torch, for every device. `backend='torch'` takes these, and the kernels must match them."""
