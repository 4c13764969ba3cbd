"""What is made from a family: folders, tables and plain checkpoints."""
