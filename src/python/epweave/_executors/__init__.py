"""Moves an exchange's parcels between ranks, differentiably."""
