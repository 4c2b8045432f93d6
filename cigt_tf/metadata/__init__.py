"""What runs and exported files store about their model, and its format versions."""
