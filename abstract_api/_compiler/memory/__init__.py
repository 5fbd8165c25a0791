"""Planning which results are written over which inputs."""
