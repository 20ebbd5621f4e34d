"""Sets of experts at run time: each turns a call into parcels, and serves those that arrive."""
