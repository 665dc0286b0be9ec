"""The rules for mixture-of-experts layers: their routers and their experts."""
