"""What `ab.interop` needs torch for."""
