"""RDMA ports and TCP connections."""
