"""The sparse runtime: holding a rung's matrices compressed, and multiplying by them."""
