"""Training across devices, on ``torch.distributed``."""
