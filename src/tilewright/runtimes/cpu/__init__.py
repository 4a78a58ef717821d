"""The CPU runtime: LLVM in process, and a pool of native threads."""
