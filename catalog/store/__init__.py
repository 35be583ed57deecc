"""The catalog file: opening it, migrating it, reading it, and the rows that come back."""
