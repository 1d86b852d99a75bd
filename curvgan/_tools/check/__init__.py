"""Tests a user's game against finite differences."""
