"""Which context runs an op: the kinds of context, and the current transform and placement."""
