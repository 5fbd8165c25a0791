"""What every eager backend shares. `abstract_api.backend` exports it."""
