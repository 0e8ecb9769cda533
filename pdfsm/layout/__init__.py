"""Where values live and how they move: index arithmetic, with no tensors."""
