"""Which context runs an op: the modes, the current transform and placement, and plugins."""
