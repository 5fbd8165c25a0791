"""The compiler: from a function, by way of the IR, to code for one backend and exact shapes."""
