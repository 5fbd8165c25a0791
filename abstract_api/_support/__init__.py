"""Small tools that know nothing of tensors: caches, locks, counters, timing and text."""
