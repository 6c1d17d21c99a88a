"""Our kernels and NCCL behind one Comm: size ranges handed over, and groups that span machines."""
