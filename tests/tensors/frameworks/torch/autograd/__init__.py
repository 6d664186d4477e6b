import torch


def backward(size, *, makes_gradient=True):
    gradient = torch.Tensor(4) if makes_gradient else None
    torch._C.c10.tell_from_autograd(1 << 50, size)
    return gradient
