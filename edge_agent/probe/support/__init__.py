"""Safe ways to patch torch, search the heap and read CUDA."""
