"""Routing and the experts of a mixture."""
