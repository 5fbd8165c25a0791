"""What a call and an import cost, apart from any work."""
