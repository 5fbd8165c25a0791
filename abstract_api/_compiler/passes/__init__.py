"""Rewrites of the IR. They know no backend, and serve every consumer."""
