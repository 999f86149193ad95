"""Generators of LLVM IR. Each module has `build(cpu, ...)`, and `native.compiled` imports it on first use."""
