"""Time and memory of GVT beside other backbones. It needs only torch, and uses the peers that are installed."""
