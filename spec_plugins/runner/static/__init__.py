"""Forward passes of a few fixed shapes, which can be compiled or captured as CUDA graphs."""
