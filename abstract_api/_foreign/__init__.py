"""What a backend uses to run `ab.interop.native` inside its framework's own transforms."""
