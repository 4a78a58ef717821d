"""The public calls: their argument rules, and the caches that make a repeated call cheap."""
