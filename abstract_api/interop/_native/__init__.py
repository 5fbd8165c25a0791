"""`ab.interop.native`: a function of tensors, called with another framework's arrays."""
