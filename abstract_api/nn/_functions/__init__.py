"""The functions of `ab.nn` that are plain Python over ops."""
