"""Work that a step can leave out, with the same loss and gradients."""
