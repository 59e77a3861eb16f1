"""The page at `/`: its files in `static/`, and the routes that only it uses."""
