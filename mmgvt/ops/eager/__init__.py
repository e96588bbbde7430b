"""The operators in plain torch, for every device. `backend='torch'` takes these, and the others are held to them."""
