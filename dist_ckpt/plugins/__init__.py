"""What a strategy implements, what it is handed, and how it is found."""
