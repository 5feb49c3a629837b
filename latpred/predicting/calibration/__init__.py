"""A GPU's stored measurements as a correction of the model: storing, fitting and applying it."""
