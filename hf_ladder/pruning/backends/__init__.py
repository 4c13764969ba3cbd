"""Backends: rules that remove weights from one matrix. They know tensors only."""
