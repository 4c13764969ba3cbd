"""The baselines, which fix each matrix's sparsity before they prune."""
