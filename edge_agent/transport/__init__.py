"""From a finished batch to the gateway: the spool on disk, and the gRPC stream."""
