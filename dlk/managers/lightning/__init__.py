"""The manager that trains on PyTorch Lightning."""
