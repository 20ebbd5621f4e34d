"""Each rank's part of the experts' weights. Nothing here communicates."""
