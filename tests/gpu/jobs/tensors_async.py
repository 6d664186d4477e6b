"""Allocates one tensor through `cudaMallocAsync`."""

import os

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"

import torch

torch.ones(12345 * 512, dtype=torch.uint8, device="cuda")  # tensor
