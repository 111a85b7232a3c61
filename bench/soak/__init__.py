"""Many requests, disconnects, bad input and kills, against one long-lived server."""
