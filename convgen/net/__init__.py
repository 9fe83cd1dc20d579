"""What a user holds: a compiled net."""
