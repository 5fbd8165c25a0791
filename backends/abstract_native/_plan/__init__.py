"""From the IR to a plan: buffers, fused loops and control flow, with their memory."""
