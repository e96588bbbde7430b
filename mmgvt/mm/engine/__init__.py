"""`GVTRunner`, with its loops and its hooks. They work with every toolbox."""
