"""The public functions, and the checks that they make before they change anything."""
