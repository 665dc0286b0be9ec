"""What each op computes, in plain torch. `patch` and the compile backend both look for these."""
