"""Shipped recipes, and the runner that carries one out."""
