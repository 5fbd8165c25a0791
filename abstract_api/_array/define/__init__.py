"""What ops are defined with: `Op`, shared rules and argument checks, and decomposition."""
