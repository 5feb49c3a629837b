"""`latpred import`: reading a file, auditing it, and adding it to the store or undoing that."""
