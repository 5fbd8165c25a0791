"""Models that come from other frameworks, and code that goes to them."""
