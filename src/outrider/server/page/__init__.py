"""The page at `/`: its files in `static/`, and the replies that only it reads."""
