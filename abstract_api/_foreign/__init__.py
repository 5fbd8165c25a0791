"""Running our code inside another framework's program, for `ab.interop.native`."""
