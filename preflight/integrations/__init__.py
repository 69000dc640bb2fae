"""What depends on one framework or another. Each module imports only its own."""
