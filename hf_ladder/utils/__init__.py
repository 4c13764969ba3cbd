"""Small tools that know nothing of pruning. Importing the package itself does not import torch."""
