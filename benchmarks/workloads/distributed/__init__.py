"""Steps on several processes, and on a remote worker."""
