"""The MoE kernels. No stored file names them, so they may change in any release."""
