"""Each API that clients speak: its bodies become a `Call`, and the pieces become its replies."""
