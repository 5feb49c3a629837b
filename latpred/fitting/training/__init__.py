"""`latpred train`: hold-outs, fitting, and scoring on what was held out."""
