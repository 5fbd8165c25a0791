"""What `ab.distributed` needs torch for."""
