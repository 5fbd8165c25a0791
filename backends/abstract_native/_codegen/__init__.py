"""From a plan to LLVM's assembly language, with the vectors written out."""
